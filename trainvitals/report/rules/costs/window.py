"""The part of a run that costs are shares of: all of its batches after warm-up."""

from collections import defaultdict
from itertools import takewhile

from trainvitals.report.aggregate.history import ProcessAttempt
from trainvitals.report.aggregate.step_ledger import Block, pooled
from trainvitals.report.rules.summary import RunSummary


def ranks_of(run: RunSummary) -> list[list[ProcessAttempt]]:
    """Each rank's attempts: the training that is judged, and any tests that followed it."""
    history = run.history
    attempts = [history.main]
    if history.judged:
        last = history.judged[-1][0].attempt
        later = (ranks for ranks in history.attempts if ranks[0].attempt > last)
        tests = takewhile(lambda ranks: not any(process.trained for process in ranks), later)
        attempts = [*history.judged, *tests]
    by_rank = defaultdict(list)
    for ranks in attempts:
        for process in ranks:
            by_rank[process.rank].append(process)
    return [by_rank[rank] for rank in sorted(by_rank)]


def evaluation_of(processes: list[ProcessAttempt]) -> Block:
    return pooled(block for process in processes for block in process.costs.evaluation.values())


def seconds_after_warm_up(run: RunSummary) -> float:
    evaluation_s = (evaluation_of(processes).total_s for processes in ranks_of(run))
    return run.pace.seconds + max(evaluation_s, default=0.0)
