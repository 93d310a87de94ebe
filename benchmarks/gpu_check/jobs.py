"""Five small training jobs in ordinary torch code, sized to the GPU that they run on."""

import itertools
import time
from dataclasses import dataclass, replace

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from trainvitals import Agent, VitalsMonitor

_INPUTS = 16
_LAYERS = 3
_SHORTEST_STEP_S = 0.01


@dataclass(frozen=True)
class Job:
    verdict: str
    cause: str | None  # of the largest cost
    width: int
    load_s: float = 0.0
    small_kernels: int = 0  # at the start of each step
    unpinned_bytes: int = 0
    reads_loss: bool = False


class Model(lightning.LightningModule):
    def __init__(self, job):
        super().__init__()
        widths = itertools.pairwise([_INPUTS, *[job.width] * (_LAYERS + 1)])
        self.layers = nn.Sequential(*(nn.Linear(*pair) for pair in widths))
        self._job = job

    def forward(self, batch):
        small = batch[0][0]
        for _ in range(self._job.small_kernels):
            small = small.neg()
        return self.layers(batch[0]).square().mean()

    def training_step(self, batch, index):
        loss = self(batch)
        if self._job.reads_loss:
            self.log("loss", loss, prog_bar=True)  # the progress bar calls `.item()`
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


class Batches(IterableDataset):
    """The same batch for as long as `goes_on` says so."""

    def __init__(self, job, goes_on):
        self._batch = [torch.randn(4 * job.width, _INPUTS).pin_memory()]
        self._batch += [torch.ones(job.unpinned_bytes, dtype=torch.uint8)] * bool(
            job.unpinned_bytes
        )
        self._load_s, self._goes_on = job.load_s, goes_on

    def __iter__(self):
        while self._goes_on():
            if self._load_s:
                time.sleep(self._load_s)
            yield self._batch


def plain(job, goes_on, config, folder):
    """With no folder, nothing is recorded."""
    model = Model(job).to("cuda")
    optimizer = model.configure_optimizers()
    loader = DataLoader(Batches(job, goes_on), batch_size=None)
    agent = folder and Agent(config, dir=folder)
    if agent:
        agent.watch(model, optimizer)
    for batch in agent.steps(loader) if agent else loader:
        loss = model([part.to("cuda", non_blocking=True) for part in batch])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if job.reads_loss:
            loss.item()
    if agent:
        agent.close()


def under_lightning(job, goes_on, config, folder):
    lightning.Trainer(
        accelerator="cuda",
        devices=1,
        max_epochs=1,
        callbacks=[VitalsMonitor(config, dir=folder)] if folder else [],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    ).fit(Model(job), DataLoader(Batches(job, goes_on), batch_size=None))


FRAMEWORKS = {"Lightning": under_lightning, "plain loop": plain}


class Stopwatch:
    """A `goes_on` that ends after some steps or seconds, and times steps on the GPU's clock."""

    WARM_UP = 5

    def __init__(self, *, steps=None, seconds=None):
        self._steps, self._seconds = steps, seconds
        self._count = -self.WARM_UP - 1
        self._first, self._last = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def __call__(self):
        self._count += 1
        if self._count < 0:
            return True
        if self._count == 0:
            self.begin()
            self._since = time.perf_counter()
        if self._count != self._steps and time.perf_counter() - self._since < (
            self._seconds or 1e9
        ):
            return True
        self.end()
        return False

    def begin(self):
        self._first.record()

    def end(self):
        self._last.record()

    @property
    def step_s(self):
        torch.cuda.synchronize()
        return self._first.elapsed_time(self._last) / 1000 / self._count


def _step_s(job):
    plain(job, stopwatch := Stopwatch(steps=5), None, None)
    return stopwatch.step_s


def sized_jobs():
    """Makes the model's work, a chain of small kernels and a copy each take about as long."""
    launching = Job("host_bound", "launch", width=8, small_kernels=100)
    while (launch_s := _step_s(launching)) < _SHORTEST_STEP_S:
        launching = replace(launching, small_kernels=launching.small_kernels * 2)
    healthy = Job("compute_bound", None, width=32)
    while (step_s := _step_s(healthy)) < launch_s:
        healthy = replace(healthy, width=healthy.width * 5 // 32 * 8)
    copying = replace(healthy, verdict="host_bound", cause="copy", unpinned_bytes=1 << 18)
    while _step_s(copying) < 1.8 * step_s:
        copying = replace(copying, unpinned_bytes=copying.unpinned_bytes * 2)
    syncing = replace(healthy, verdict="host_bound", cause="sync", reads_loss=True)
    kernels = round(launching.small_kernels * 1.2 * step_s / launch_s)
    return {
        "healthy": healthy,
        "starved": replace(healthy, verdict="input_bound", cause="loader", load_s=2 * step_s),
        "launch-bound": launching,
        "copy-bound": copying,
        "sync-bound": replace(syncing, small_kernels=kernels),
    }
