"""Real models, and a job that trains one in a plain loop or under Lightning.

A case is a subclass of `Case` that makes the job slower in one way. Its speed is measured by a
stopwatch of the job's own, with the cause and without it.
"""

import gzip
import time
from importlib import resources

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from trainvitals import Agent, VitalsMonitor

BATCH = 32
WARM_UP_STEPS = 3
CONFIG = {"run": {"summary": False}}


def convnet():
    layers = [nn.Unflatten(1, (1, 8, 8)), nn.Upsample(16)]
    for inputs in (1, 32, 32):
        layers += [nn.Conv2d(inputs, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, 10))


def transformer():
    layers = [nn.TransformerEncoderLayer(128, 4, 256, 0.0, batch_first=True) for _ in range(2)]
    embed = [nn.Unflatten(1, (16, 4)), nn.Linear(4, 128)]
    return nn.Sequential(*embed, *layers, nn.Flatten(), nn.Linear(16 * 128, 10))


def mlp():
    hidden = [layer for _ in range(3) for layer in (nn.Linear(1024, 1024), nn.GELU())]
    return nn.Sequential(nn.Linear(64, 1024), *hidden, nn.Linear(1024, 10))


MODELS = (convnet, transformer, mlp)


class Digits(Dataset):
    """Handwritten digits, as 64 floats and a label. It repeats them up to `length`."""

    def __init__(self, length=1_000_000):
        packed = (resources.files("trainvitals.cli") / "data/digits.csv.gz").read_bytes()
        table = torch.tensor(np.loadtxt(gzip.decompress(packed).splitlines(), delimiter=","))
        self.items = [(row[:64].float() / 16, int(row[64])) for row in table]
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.items[index % len(self.items)]


class Case:
    """A healthy job. A subclass overrides some of the methods, to plant one cause."""

    cause = None  # as the report names it
    function = None  # the function that the report should name, if there is one
    frameworks = ("plain", "lightning")
    validates_every = 20  # steps, if there is a validation loader
    seconds = 2.5  # of training after warm-up

    def __init__(self, extra_s):
        """The cause should add about `extra_s` to an average step. With 0, it is put right."""
        self.extra_s = extra_s

    def train_loader(self):
        return DataLoader(Digits(), BATCH)

    def validation_loader(self):
        return None

    def loss(self, model, batch, step):
        """Runs inside the training step, in both frameworks."""
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def after_step(self, model, step):
        """Runs after the optimizer's step, in a plain loop only."""

    def trainer_options(self, folder):
        """Arguments of Lightning's Trainer, such as `callbacks` or `logger`."""
        return {}


class Stopwatch:
    """The time per step after warm-up, which it ends at a multiple of `period` steps."""

    def __init__(self, seconds, period):
        self.seconds, self.period, self.steps, self.step_s = seconds, period, -WARM_UP_STEPS, None
        self.backward_s = 0.0

    def backward(self, loss):
        """Is the same work in every job, so its time shows how fast the machine was."""
        began = time.perf_counter()
        loss.backward()
        if self.steps >= 0:
            self.backward_s += time.perf_counter() - began

    def tick(self):
        """Called as each step ends. Returns whether that was the last."""
        self.steps += 1
        if self.steps == 0:
            self.began = time.perf_counter()
        elif self.steps > 0 and self.steps % self.period == 0:
            elapsed = time.perf_counter() - self.began
            self.step_s = elapsed / self.steps
            return elapsed >= self.seconds
        return False


def plain(case, model, watch, folder):
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    train, validation, step = case.train_loader(), case.validation_loader(), 0
    with Agent(CONFIG, dir=f"{folder}/run") as agent:
        agent.watch(model, optimizer)
        while True:
            for batch in agent.steps(train):
                optimizer.zero_grad()
                watch.backward(case.loss(model, batch, step))
                optimizer.step()
                case.after_step(model, step)
                if watch.tick():
                    return
                step += 1
                if validation is not None and step % case.validates_every == 0:
                    with torch.no_grad():
                        for held_out in agent.steps(validation):
                            model(held_out[0])


class Module(L.LightningModule):
    def __init__(self, case, model, watch):
        super().__init__()
        self.case, self.model, self.watch = case, model, watch

    def backward(self, loss):
        self.watch.backward(loss)

    def training_step(self, batch, index):
        loss = self.case.loss(self.model, batch, self.global_step)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.model(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


class Finished(BaseException):
    """Ends a fit at once. Asked to stop, the Trainer would validate one more time."""


def lightning(case, model, watch, folder):
    class Stop(L.Callback):
        def on_train_batch_end(self, *_):
            if watch.tick():
                raise Finished

    validation = case.validation_loader()
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    if validation is not None:
        options |= {"val_check_interval": case.validates_every, "check_val_every_n_epoch": None}
    options |= case.trainer_options(folder)
    callbacks = [*options.pop("callbacks", ()), VitalsMonitor(CONFIG, dir=f"{folder}/run"), Stop()]
    trainer = L.Trainer(
        callbacks=callbacks, max_epochs=-1, enable_model_summary=False, accelerator="cpu", **options
    )
    try:
        trainer.fit(Module(case, model, watch), case.train_loader(), validation)
    except Finished:
        return


def train(case, make_model, framework, folder):
    """Returns the seconds of an average step, with all between steps, and of its backward pass."""
    torch.manual_seed(0)
    watch = Stopwatch(case.seconds, case.validates_every)
    {"plain": plain, "lightning": lightning}[framework](case, make_model(), watch, folder)
    return watch.step_s, watch.backward_s / watch.steps
