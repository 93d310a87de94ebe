"""Predicted against measured speed-up: `python -m benchmarks.speedup_forecast`.

A real network trains under Lightning with a delay in its loader, and the report predicts what
removing the delay would gain. It then trains without the delay, timed by a separate callback.
"""

import argparse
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
from trainvitals.report.reader import read_report

DELAYS = (0.33, 1.0, 3.0)  # in steps without a delay: a data wait of about 25, 50 and 75 %
UNTIMED_STEPS = 5
TOLERANCE = 0.1


class Delayed(Dataset):
    """Each item is a whole batch."""

    def __init__(self, batches, delay_s):
        self.batches, self.delay_s = batches, delay_s
        self.batch = torch.randn(256, 512), torch.randint(10, (256,))

    def __len__(self):
        return self.batches

    def __getitem__(self, index):
        if self.delay_s:
            time.sleep(self.delay_s)
        return self.batch


class Network(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(512, 768), nn.ReLU(), nn.Linear(768, 768), nn.ReLU(), nn.Linear(768, 10)
        )

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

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


def train(steps, delay_s):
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
        trainer.fit(Network(), DataLoader(Delayed(steps, delay_s), batch_size=None))
        return stopwatch.step_s, read_report(Path(folder))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    base_s, _ = train(args.steps, 0)
    rows = []
    for delay in DELAYS:
        rounds = []
        for _ in range(args.rounds):
            starved_s, report = train(args.steps, delay * base_s)
            fed_s, _ = train(args.steps, 0)
            rounds.append((report.data_wait_frac, report.speedup_if_fed, starved_s / fed_s))
        rows.append((delay * base_s, *map(statistics.median, zip(*rounds, strict=True))))
    print(f"\nMedians of {args.rounds} rounds of {args.steps} steps of {base_s * 1e3:.1f} ms")
    print("delay ms  data wait  predicted  measured   error")
    errors = [predicted / measured - 1 for _, _, predicted, measured in rows]
    for (delay_s, wait, predicted, measured), error in zip(rows, errors, strict=True):
        print(
            f"{delay_s * 1e3:8.1f}  {wait:9.0%}  {predicted:8.2f}x  {measured:7.2f}x  {error:+6.1%}"
        )
    raise SystemExit(0 if max(map(abs, errors)) <= TOLERANCE else 1)


if __name__ == "__main__":
    main()
