"""A loader that mixes Python, native code and I/O in stretches of 1 ms, and times each itself."""

import time
from collections import Counter
from pathlib import Path

from torch.utils.data import DataLoader

from benchmarks.diagnosis.job import BATCH, Case, Digits
from benchmarks.diagnosis.tuning_cases import augment, decode, download
from trainvitals.report.read.reader import read_history
from trainvitals.report.rules.costs.places import line_shares, sampled
from trainvitals.report.rules.summary import RunSummary

TRUE_SECONDS = Counter()


class MixedDigits(Digits):
    def __getitem__(self, index):
        for work in (augment, decode, download) if index % 2 else ():
            began = time.perf_counter()
            work(0.001)
            TRUE_SECONDS[work.__name__] += time.perf_counter() - began
        return super().__getitem__(index)


class MixedLoader(Case):
    seconds = 5.0

    def train_loader(self):
        return DataLoader(MixedDigits(), BATCH)


def shares(folder):
    """Each function's true and sampled share of the loader's time."""
    found = Counter()
    run = RunSummary(read_history(Path(folder, "run")))
    for where, share in line_shares(sampled(run, "loader")).items():
        found[where.function] += share
    return {name: (s / TRUE_SECONDS.total(), found[name]) for name, s in TRUE_SECONDS.items()}
