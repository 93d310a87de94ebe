"""The part of a run that costs are shares of: all of its batches after warm-up."""

from collections import defaultdict
from itertools import takewhile

from trainvitals.pipeline.events import CostEvent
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


def evaluation_of(processes: list[ProcessAttempt], stage: str | None = None) -> Block:
    """One rank's batches outside training: all of them, or one stage's."""
    stages = (item for process in processes for item in process.costs.evaluation.items())
    return pooled(block for own, block in stages if stage in (own, None))


def totals_of(run: RunSummary, cause: str, *, sampled: bool | None = None) -> list[CostEvent]:
    """A cause's totals on the rank that has most of it, since the others wait for that one."""
    by_rank = [
        [
            total
            for process in rank
            for total in process.costs.totals(cause)
            if sampled in (None, total.samples is not None)
        ]
        for rank in ranks_of(run)
    ]
    return max(by_rank, key=lambda totals: sum(total.seconds for total in totals), default=[])


def seconds_after_warm_up(run: RunSummary) -> float:
    evaluation_s = (evaluation_of(processes).total_s for processes in ranks_of(run))
    return run.pace.seconds + max(evaluation_s, default=0.0)
