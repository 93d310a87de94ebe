"""The cost of logging a row of ten floats, and of a new column."""

import random
import time
from functools import partial

from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from benchmarks.measuring import interleave, judge_ratio, show
from trainvitals import Agent, VitalsLogger

ROUNDS = 5
SAVED_ROWS = 10_000
CHANCE = random.Random(0)
ROWS = [{f"metric_{n}": CHANCE.random() for n in range(10)} for _ in range(1000)]


class ToTensorBoard:
    def __init__(self, folder):
        agent = Agent({"sources": {}, "sinks": {"tensorboard": None}}, dir=folder)
        self.experiment, self.log_metrics = agent.start(), agent.log

    def finalize(self, status):
        self.experiment.close()


def log_rows(logger, count):
    for step in range(count):
        logger.log_metrics(ROWS[step % 1000], step)


def saved_rows(make, folder):
    """On the wall clock, with `save` after every row as the Trainer has it, and the closing."""
    logger = make(folder)
    assert logger.experiment
    began = time.perf_counter()
    for step in range(SAVED_ROWS):
        logger.log_metrics(ROWS[step % 1000], step)
        logger.save()
    logger.finalize("success")
    return (time.perf_counter() - began) / SAVED_ROWS * 1e6


def whole_process(make, count, folder):
    began = time.process_time()
    logger = make(folder)
    log_rows(logger, count)
    logger.finalize("success")
    return (time.process_time() - began) / count * 1e6


def stall(make, folder):
    """On the wall clock: the row with the new name and the next hundred, each with its save."""
    logger = make(folder)
    log_rows(logger, 200_000)
    logger.save()
    longest = 0.0
    for step in range(200_000, 200_101):
        began = time.perf_counter()
        logger.log_metrics({**ROWS[0], "new": 1.0}, step)
        logger.save()
        longest = max(longest, time.perf_counter() - began)
    logger.finalize("success")
    return longest * 1e3


def compare(title, peer, ours, target, unit="µs", rounds=ROUNDS, **further):
    print(title)
    results = interleave({"peer": peer, "ours": ours, **further}, rounds)
    show(peer.args[0].__name__, results["peer"], unit)
    show("trainvitals", results["ours"], unit)
    for name in further:
        show(f"trainvitals, {name.replace('_', ' ')}", results[name], unit)
    judge_ratio(results["peer"], results["ours"], target)


def main():
    both = (CSVLogger, VitalsLogger)
    compare("A row that is saved at once", *(partial(saved_rows, make) for make in both), 3)
    for title, peer, ours, target in (
        ("CSV, saved in hundreds", partial(whole_process, CSVLogger, 20_000), VitalsLogger, 1),
        ("TensorBoard", partial(whole_process, TensorBoardLogger, 5000), ToTensorBoard, 20),
    ):
        count = peer.args[1]
        title = f"A row to {title}, the whole process's CPU time ({count:,} rows)"
        longer = partial(whole_process, ours, 10 * count)
        compare(title, peer, partial(whole_process, ours, count), target, ten_times_the_rows=longer)
    title = "The caller's longest stall on a new column after 200,000 rows"
    compare(title, *(partial(stall, make) for make in both), 50, "ms", rounds=3)


if __name__ == "__main__":
    main()
