"""Predicted against measured speed-up: `python -m benchmarks.speedup_forecast`.

A real network trains under Lightning with a delay in its loader, and the report predicts what
removing the delay would gain. It then trains without the delay, timed by a separate callback.

The delay either keeps the CPU busy, like decoding, or sleeps, like slow storage. The prediction
assumes that the step's own time stays the same, yet a core may compute more slowly after a sleep or
beside other work; the last columns show how much it changed. In the `padded` rows each step is
padded to a fixed time, as a stand-in for an accelerator whose speed does not depend on the host.
"""

import argparse
import itertools
import logging
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from trainvitals import VitalsMonitor
from trainvitals.report.rules.analysis import read_report

DELAYS = (0.33, 1.0, 3.0)  # in steps without a delay: a data wait of about 25, 50 and 75 %
UNTIMED_STEPS = 2
TOLERANCE = 0.1


def spin(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


SETUPS = {"busy": (spin, 0.0), "asleep": (time.sleep, 0.0), "padded": (time.sleep, 0.04)}


class Delayed(Dataset):
    """Each item is a whole batch."""

    def __init__(self, batches, delay_s, pause=time.sleep):
        self.batches, self.delay_s, self.pause = batches, delay_s, pause
        self.batch = torch.randn(256, 512), torch.randint(10, (256,))

    def __len__(self):
        return self.batches

    def __getitem__(self, index):
        if self.delay_s:
            self.pause(self.delay_s)
        return self.batch


class Network(L.LightningModule):
    def __init__(self, padded_s):
        super().__init__()
        self.padded_s = padded_s
        self.layers = nn.Sequential(
            nn.Linear(512, 768), nn.ReLU(), nn.Linear(768, 768), nn.ReLU(), nn.Linear(768, 10)
        )

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def optimizer_step(self, *args, **kwargs):
        until = time.perf_counter() + self.padded_s
        super().optimizer_step(*args, **kwargs)  # runs the forward and backward passes too
        if self.padded_s:
            time.sleep(max(until - time.perf_counter(), 0))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


class Stopwatch(L.Callback):
    def __init__(self):
        self.ends = []

    def on_train_batch_end(self, *_):
        self.ends.append(time.perf_counter())

    @property
    def step_s(self):
        ends = self.ends[UNTIMED_STEPS:]
        return (ends[-1] - ends[0]) / (len(ends) - 1)


def train(steps, padded_s, delay_s=0.0, pause=None):
    """The measured step time, and the report."""
    with tempfile.TemporaryDirectory() as folder:
        stopwatch = Stopwatch()
        trainer = L.Trainer(
            accelerator="cpu",
            max_epochs=1,
            callbacks=[VitalsMonitor(dir=folder), stopwatch],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Network(padded_s), DataLoader(Delayed(steps, delay_s, pause), batch_size=None))
        return stopwatch.step_s, read_report(Path(folder))


def measure(steps, padded_s, delay_s, pause):
    starved_s, starved = train(steps, padded_s, delay_s, pause)
    fed_s, fed = train(steps, padded_s)
    computes = starved.per_rank[0].compute_s, fed.per_rank[0].compute_s
    return starved.data_wait_frac, starved.speedup_if_fed, starved_s / fed_s, *computes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    base_s, _ = train(args.steps, 0.0)
    lines, errors = [], []
    for (name, (pause, padded_s)), delay in itertools.product(SETUPS.items(), DELAYS):
        delay_s = delay * (padded_s or base_s)
        rounds = [measure(args.steps, padded_s, delay_s, pause) for _ in range(args.rounds)]
        wait, predicted, measured, starved_s, fed_s = map(
            statistics.median, zip(*rounds, strict=True)
        )
        errors.append(predicted / measured - 1)
        lines.append(
            f"{name:>6}  {wait:9.0%}  {predicted:8.2f}x  {measured:7.2f}x  {errors[-1]:+6.1%}"
            f"  {starved_s * 1e3:18.1f}  {fed_s * 1e3:4.1f}"
        )
    print(f"\nMedians of {args.rounds} rounds of {args.steps} steps")
    print(
        " delay  data wait  predicted  measured   error  compute ms starved   fed", *lines, sep="\n"
    )
    raise SystemExit(0 if max(map(abs, errors)) <= TOLERANCE else 1)


if __name__ == "__main__":
    main()
