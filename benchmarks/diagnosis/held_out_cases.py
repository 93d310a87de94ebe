"""These cases were written by a model that had not seen the rules of the diagnosis.

They were not used for tuning.
"""

import gc
import itertools
import json
import os
import re
import tempfile
import time
import weakref
from pathlib import Path

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from PIL import Image, ImageFilter
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from benchmarks.diagnosis.job import BATCH, Case, Digits

PERIOD = 20  # steps, within which every pattern repeats
HEALTHY_STEP_S = 0.02


def cost_of(work):
    """Seconds of CPU for one call of `work`, which other processes barely affect."""
    costs = []
    for _ in range(5):
        began = time.thread_time()
        work()
        costs.append(time.thread_time() - began)
    return float(np.median(costs))


def how_many(seconds, work):
    """The number of calls of `work` that fill `seconds`."""
    return max(1, round(seconds / cost_of(work))) if seconds else 0


def due(step, times):
    """Whether `step` is one of `times` steps that are spread evenly over each period."""
    return (step + 1) * times // PERIOD > step * times // PERIOD


class ShardStream(IterableDataset):
    def __init__(self, latency_s):
        self.digits, self.latency_s = Digits(), latency_s

    def download_shard(self, number):
        if self.latency_s:
            time.sleep(self.latency_s)  # stands for a request to an object store
        size = PERIOD * BATCH
        return [self.digits[number * size + offset] for offset in range(size)]

    def __iter__(self):
        for number in itertools.count():
            yield from self.download_shard(number)


class RemoteShards(Case):
    """A worker downloads each shard only once it has used up the one before."""

    cause, function = "loader", "download_shard"

    def train_loader(self):
        hidden_s = 2 * HEALTHY_STEP_S  # by the two batches that are prefetched
        latency_s = PERIOD * self.extra_s + hidden_s if self.extra_s else 0
        return DataLoader(ShardStream(latency_s), BATCH, num_workers=1)


class BalancedBatches(Sampler):
    def __init__(self, rows, cached):
        labels = np.array([label for _, label in Digits().items])
        self.labels, self.distinct = np.resize(labels, rows), len(labels)
        self.pools = self.group_by_class() if cached else None

    def group_by_class(self):
        return [np.flatnonzero(self.labels == label) for label in range(10)]

    def __iter__(self):
        random = np.random.default_rng(0)
        while True:
            pools = self.pools or self.group_by_class()
            chosen = [pools[slot % 10] for slot in range(BATCH)]
            yield [int(pool[random.integers(len(pool))]) % self.distinct for pool in chosen]


class RegroupingSampler(Case):
    """A class-balanced sampler goes through all the labels again for every batch."""

    cause, function, frameworks = "loader", "group_by_class", ("plain",)

    def train_loader(self):
        unit = 100_000
        units = how_many(self.extra_s, BalancedBatches(unit, cached=False).group_by_class)
        sampler = BalancedBatches(unit * max(1, units), cached=not self.extra_s)
        return DataLoader(Digits(), batch_sampler=sampler)


def load_scan(path):
    with Image.open(path) as scan:
        small = scan.convert("L").filter(ImageFilter.GaussianBlur(2)).resize((8, 8), Image.LANCZOS)
    return torch.from_numpy(np.array(small, dtype=np.float32)).flatten() / 255


class Scans(Dataset):
    def __init__(self, path, length, cached):
        self.path, self.length = path, length
        self.cache = load_scan(path) if cached else None

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return load_scan(self.path) if self.cache is None else self.cache, index % 10


class FullSizeValidationImages(Case):
    """Every validation decodes and shrinks the original images, with no workers."""

    cause, function = "validation_loader", "load_scan"

    def validation_loader(self):
        self.scans = tempfile.TemporaryDirectory(dir=".")
        path, length = Path(self.scans.name).resolve() / "scan.jpg", 2 * BATCH

        def write(side):
            pixels = np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(path)

        write(256)
        if self.extra_s:
            area = PERIOD * self.extra_s / length / cost_of(lambda: load_scan(path))
            write(round(256 * area**0.5))
        return DataLoader(Scans(path, length, cached=not self.extra_s), BATCH)


CAPTION = "<p>A <b>hand-written</b> digit,  no. 4,817 (scan_03.png); it's slanted &amp; faint.</p> "


def count_words(captions):
    total = 0
    for caption in captions:
        total += len(re.findall(r"[a-z]+(?:['-][a-z]+)*", re.sub(r"<.*?>|&\w+;", " ", caption)))
    return total


class WordCountInStep(Case):
    """The step cleans and splits the raw captions, only to keep a count of the words seen."""

    cause, function = "user_code", "count_words"

    def __init__(self, extra_s):
        super().__init__(extra_s)
        repeats = how_many(extra_s, lambda: count_words([CAPTION] * BATCH))
        self.captions, self.words = [CAPTION * repeats] * BATCH, 0

    def loss(self, model, batch, step):
        loss = super().loss(model, batch, step)
        if self.extra_s:
            self.words += count_words(self.captions)
        return loss


class Scheduler:
    def __init__(self, latency_s):
        self.latency_s = latency_s

    def renew_lease(self, step):
        request = json.dumps({"job": "digits", "step": step})
        time.sleep(self.latency_s)  # stands for a blocking request
        return json.loads(request)


class BlockingHeartbeat(Case):
    """Every fifth step waits for the cluster's scheduler to answer a heartbeat."""

    cause, function, frameworks = "user_code", "renew_lease", ("plain",)

    def __init__(self, extra_s):
        super().__init__(extra_s)
        self.scheduler = Scheduler(5 * extra_s)

    def after_step(self, model, step):
        if self.extra_s and step % 5 == 4:
            self.scheduler.renew_lease(step)


class WeightQuantiles(L.Callback):
    SAMPLE = 20_000

    def __init__(self, resamples):
        self.resamples, self.random, self.interval = resamples, np.random.default_rng(0), None

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if not self.resamples or trainer.global_step % 2:
            return
        weights = max(module.parameters(), key=torch.numel).detach().numpy().ravel()
        estimates = [
            np.quantile(self.random.choice(weights, self.SAMPLE), (0.01, 0.5, 0.99))
            for _ in range(self.resamples)
        ]
        self.interval = np.min(estimates, axis=0), np.max(estimates, axis=0)


class BootstrappingCallback(Case):
    """A callback bootstraps quantiles of the weights, at every other step."""

    cause, function, frameworks = "callback", "on_before_optimizer_step", ("lightning",)

    def trainer_options(self, folder):
        random = np.random.default_rng(0)
        weights = random.standard_normal(50_000, dtype=np.float32)
        resamples = how_many(
            2 * self.extra_s,
            lambda: np.quantile(random.choice(weights, WeightQuantiles.SAMPLE), (0.01, 0.5, 0.99)),
        )
        return {"callbacks": [WeightQuantiles(resamples)]}


class HistoryLogger(Logger):
    name, version = "history", 0

    def __init__(self, path, earlier_rows):
        super().__init__()
        self.path = path
        self.rows = [{"step": row, "loss": 1 / (row + 3)} for row in range(earlier_rows)]

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append({"step": step, **metrics})
        with open(self.path, "w") as file:
            json.dump(self.rows, file, indent=2)


class RewritingLogger(Case):
    """A logger writes out the whole history of a resumed run whenever it adds a row."""

    cause, function, frameworks = "callback", "log_metrics", ("lightning",)

    def trainer_options(self, folder):
        path, unit, every = os.path.join(folder, "history.json"), 500, 10
        trial = HistoryLogger(path, unit)
        units = how_many(every * self.extra_s, lambda: trial.log_metrics({"loss": 1.0}, 0))
        return {"logger": HistoryLogger(path, unit * units), "log_every_n_steps": every}


class CollectingAgainstALeak(Case):
    """The loop calls the collector to keep memory down, and it walks all the annotations."""

    cause, frameworks = "gc", ("plain",)

    def train_loader(self):
        # Without the freeze, the imported modules alone would cost more than the least `extra_s`.
        gc.freeze()
        weakref.finalize(self, gc.unfreeze)
        self.annotations = [{"id": row, "boxes": [[0, 0, 8, 8]]} for row in range(100_000)]
        self.times = how_many(PERIOD * self.extra_s, gc.collect)
        return super().train_loader()

    def after_step(self, model, step):
        if due(step, self.times):
            gc.collect()


class BucketIO(TorchCheckpointIO):
    def __init__(self, total_s):
        super().__init__()
        self.total_s = total_s

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        began = time.perf_counter()
        super().save_checkpoint(checkpoint, path, storage_options)
        time.sleep(max(0, self.total_s - (time.perf_counter() - began)))  # stands for the upload


class UploadedCheckpoints(Case):
    """Training waits for frequent checkpoints to be saved and uploaded."""

    cause, frameworks = "checkpoint", ("lightning",)

    def trainer_options(self, folder):
        every = PERIOD if self.extra_s else 1_000_000
        saver = ModelCheckpoint(
            os.path.join(folder, "checkpoints"), every_n_train_steps=every, save_weights_only=True
        )
        return {
            "enable_checkpointing": True,
            "callbacks": [saver],
            "plugins": [BucketIO(PERIOD * self.extra_s)],
        }


def focal_loss(logits, labels, gamma):
    errors = nn.functional.cross_entropy(logits, labels, reduction="none")
    return ((1.001 - torch.exp(-errors)) ** gamma * errors).mean()


class AnnealedPythonFloat(Case):
    """A compiled loss takes a scheduled Python float, and is compiled again for each value."""

    cause, function, frameworks = "recompile", "focal_loss", ("plain",)

    def __init__(self, extra_s):
        super().__init__(extra_s)
        logits, labels = torch.zeros(BATCH, 10, requires_grad=True), torch.zeros(BATCH).long()
        self.compiled = torch.compile(focal_loss, backend="eager", dynamic=False)
        gammas = itertools.count(2.0)
        self.times = how_many(PERIOD * extra_s, lambda: self.call(logits, labels, next(gammas)))
        torch.compiler.reset()
        self.gamma = 1.0

    def call(self, *arguments):
        with torch._dynamo.config.patch(recompile_limit=10_000, accumulated_recompile_limit=10_000):
            return self.compiled(*arguments)

    def loss(self, model, batch, step):
        if due(step, self.times):
            self.gamma += 0.001
        return self.call(model(batch[0]), batch[1], self.gamma)


CASES = [
    RemoteShards,
    RegroupingSampler,
    FullSizeValidationImages,
    WordCountInStep,
    BlockingHeartbeat,
    BootstrappingCallback,
    RewritingLogger,
    CollectingAgainstALeak,
    UploadedCheckpoints,
    AnnealedPythonFloat,
]
