"""What monitoring adds to the CPU time of a real model's steps, measured directly.

Two processes train the same network under Lightning on one core, one with `VitalsMonitor` and its
defaults. They take turns a few steps at a time, in random order, so that the machine's drift falls
on both. Each turn's CPU time is that of all the process's threads. The control is the same with no
monitor on either side, and shows what two equal processes differ by.

`python -m benchmarks.real_model [ROUNDS [SECONDS]]`
"""

import math
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, stdev

from benchmarks.measuring import judge, quiet_scratch
from tests.simulated_nvml import driver_env

SETTLING_S = 45  # the stack sampler has by then slowed down from its first rate
BATCH = 30
STEPS_IN_A_TURN = 2
# Page faults are much of the noise. With these, glibc keeps the memory that it has.
NO_PAGE_FAULTS = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
T_95 = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78, 6: 2.57, 7: 2.45, 8: 2.36}  # by the count of rounds


def contend(monitored, pipe):
    import lightning as L
    import torch
    from torch import nn

    from trainvitals import VitalsMonitor

    class Net(L.LightningModule):
        def __init__(self):
            super().__init__()
            layers = []
            for before, after in ((3, 32), (32, 64), (64, 128)):
                layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after)]
                layers += [nn.ReLU(), nn.MaxPool2d(2)]
            self.net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, 10))

        def training_step(self, batch, batch_idx):
            loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-3)

    def batches():
        batch = [torch.randn(BATCH, 3, 32, 32), torch.randint(10, (BATCH,))]
        while pipe.recv():
            began = time.process_time()
            yield from [batch] * STEPS_IN_A_TURN
            pipe.send((began, time.process_time()))

    torch.cuda.is_available = lambda: False  # a CUDA build would believe the simulated driver
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with quiet_scratch() as folder:
        L.Trainer(
            max_epochs=1,
            accelerator="cpu",
            logger=False,
            callbacks=[VitalsMonitor(dir=folder)] if monitored else [],
            enable_progress_bar=False,
            enable_checkpointing=False,
            enable_model_summary=False,
        ).fit(Net(), batches())


def one_round(monitored, seconds, chance):
    """Each side's turns, as readings of its CPU clock."""
    spawn = multiprocessing.get_context("spawn")
    pipes = [spawn.Pipe() for _ in range(2)]
    sides = [
        spawn.Process(target=contend, args=(on, theirs))
        for on, (_, theirs) in zip((False, monitored), pipes, strict=True)
    ]
    for side, (_, theirs) in zip(sides, pipes, strict=True):
        side.start()
        theirs.close()

    def take_turns(for_s):
        turns, until = ([], []), time.monotonic() + for_s
        while not turns[0] or time.monotonic() < until:
            for index in chance.sample((0, 1), 2):
                pipes[index][0].send(True)
                turns[index].append(pipes[index][0].recv())
        return turns

    take_turns(0)
    if hasattr(os, "sched_setaffinity"):
        for thread in (t for side in sides for t in os.listdir(f"/proc/{side.pid}/task")):
            os.sched_setaffinity(int(thread), {max(os.sched_getaffinity(0))})
    take_turns(SETTLING_S if monitored else 2)
    turns = take_turns(seconds)
    for side, (ours, _) in zip(sides, pipes, strict=True):
        ours.send(False)
        side.join()
    return turns


def in_turns(turns):
    return sum(ended - began for began, ended in turns)


def interval(values):
    half = T_95.get(len(values), 2.3) * stdev(values) / math.sqrt(len(values))
    mean = fmean(values)
    return f"{mean:+.2f} % (95 % interval {mean - half:+.2f} to {mean + half:+.2f})"


def main(rounds=3, seconds=30):
    chance, found = random.Random(0), {True: [], False: []}
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(NO_PAGE_FAULTS, **driver_env(Path(folder), gpus=1))
        for _ in range(rounds):
            for monitored in found:
                found[monitored].append(one_round(monitored, seconds, chance))
    bare = [turn for off, _ in found[True] for turn in off]
    step_ms = 1e3 * in_turns(bare) / len(bare) / STEPS_IN_A_TURN
    print(f"A convolutional network with steps of {step_ms:.0f} ms: {len(bare):,} pairs of turns")
    added, control = (
        [100 * (in_turns(b) / in_turns(a) - 1) for a, b in found[each]] for each in found
    )
    print(f"  monitored against unmonitored   {interval(added)}")
    print(f"  unmonitored against unmonitored {interval(control)}")
    # Timers also fire during the other side's turns, when nothing else of this process runs.
    idle = [100 * ((b[-1][1] - b[0][0]) - in_turns(b)) / in_turns(a) for a, b in found[True]]
    print(f"  background threads alone        {interval(idle)}")
    judge("target under 0.5 %", fmean(added) < 0.5)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
