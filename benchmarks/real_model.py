"""A convolutional network with steps of about 50 ms, with and without the monitor.

The two fits run at the same time, a process each, so that a machine's drift falls on both. They
still differ by more than the monitor costs. So each fit's CPU time, over all threads and from start
to close, is also taken relative to that of its own forward and backward passes.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median, quantiles

import lightning as L
import torch
from torch import nn

from benchmarks.measuring import judge, quiet_scratch, show
from trainvitals import VitalsMonitor

STEPS = 1200
ROUNDS = 3
STEP_S = 0.05


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        layers = []
        for before, after in ((3, 32), (32, 64), (64, 128)):
            layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after)]
            layers += [nn.ReLU(), nn.MaxPool2d(2)]
        self.net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, 10))
        self.ends, self.arithmetic_s = [], 0.0

    def timed(self, work):
        began = time.thread_time()
        result = work()
        self.arithmetic_s += time.thread_time() - began
        return result

    def training_step(self, batch, batch_idx):
        loss = self.timed(lambda: nn.functional.cross_entropy(self.net(batch[0]), batch[1]))
        self.log("loss", loss)
        return loss

    def backward(self, loss):
        self.timed(loss.backward)

    def on_train_batch_end(self, *_):
        self.ends.append(time.perf_counter())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def fit(make_callback, batch_size, steps):
    torch.manual_seed(0)
    model, batch = Net(), [torch.randn(batch_size, 3, 32, 32), torch.randint(10, (batch_size,))]
    began = time.process_time()
    L.Trainer(
        max_epochs=1,
        accelerator="cpu",
        logger=False,
        callbacks=[make_callback()],
        enable_progress_bar=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    ).fit(model, iter([batch] * steps))
    cpu_s = time.process_time() - began
    times = [1e3 * (b - a) for a, b in zip(model.ends, model.ends[1:], strict=False)]
    return {"cpu": cpu_s, "relative": cpu_s / model.arithmetic_s, "times": times}


def contend(monitored, batch_size, steps=STEPS):
    torch.set_num_threads(1)
    with quiet_scratch() as folder:
        return fit(
            lambda: VitalsMonitor(dir=folder) if monitored else L.Callback(), batch_size, steps
        )


def main():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        trial, _ = pool.map(contend, (True, True), (32, 32), (40, 40))  # also the warm-up
        batch_size = round(32 * 1e3 * STEP_S / median(trial["times"]))
        print(
            f"A convolutional network, batches of {batch_size} ({STEPS:,} steps, {ROUNDS} rounds)"
        )
        pairs = [list(pool.map(contend, (False, True), [batch_size] * 2)) for _ in range(ROUNDS)]
    for name, runs in zip(("unmonitored", "monitored"), zip(*pairs, strict=True), strict=True):
        times = [step for run in runs for step in run["times"]]
        slowest = quantiles(times, n=1000)[-1]
        print(f"  {name}: median step {median(times):.1f} ms, p99.9 {slowest:.1f} ms")
    whole, relative = ([100 * (b[k] / a[k] - 1) for a, b in pairs] for k in ("cpu", "relative"))
    show("more CPU, whole fits compared", whole, "%")
    show("more CPU, relative to forward and backward", relative, "%")
    judge("target under 0.5 %", median(relative) < 0.5)


if __name__ == "__main__":
    main()
