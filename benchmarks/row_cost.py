"""The cost of logging a row of ten floats, and of a new column."""

import random
import time
from functools import partial

from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from benchmarks.measuring import interleave, judge_ratio, show
from trainvitals import Agent, VitalsLogger

ROUNDS = 7
BELOW_THE_QUEUES_LIMIT = 10_000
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


def callers_share(make, folder):
    logger = make(folder)
    assert logger.experiment
    began = time.thread_time()
    log_rows(logger, BELOW_THE_QUEUES_LIMIT)
    took = time.thread_time() - began
    logger.finalize("success")
    return took / BELOW_THE_QUEUES_LIMIT * 1e6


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
    time.sleep(0.5)  # a run at any real pace has an empty queue
    longest = 0.0
    for step in range(200_000, 200_101):
        began = time.perf_counter()
        logger.log_metrics({**ROWS[0], "new": 1.0}, step)
        logger.save()
        longest = max(longest, time.perf_counter() - began)
        time.sleep(0.01)  # so that these rows span the sink's own work on the header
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
    compare("A row, the caller's CPU time", *(partial(callers_share, make) for make in both), 4)
    for title, peer, ours, target in (
        ("CSV", partial(whole_process, CSVLogger, 100_000), VitalsLogger, 1.5),
        ("TensorBoard", partial(whole_process, TensorBoardLogger, 5000), ToTensorBoard, 20),
    ):
        count = peer.args[1]
        title = f"A row to {title}, the whole process's CPU time ({count:,} rows)"
        longer = partial(whole_process, ours, 10 * count)
        compare(title, peer, partial(whole_process, ours, count), target, ten_times_the_rows=longer)
    title = "The caller's longest stall on a new column after 200,000 rows"
    compare(title, *(partial(stall, make) for make in both), 1000, "ms", rounds=3)


if __name__ == "__main__":
    main()
