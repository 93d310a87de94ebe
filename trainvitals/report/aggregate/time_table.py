"""Where all of a run's time went."""

from collections.abc import Sequence
from math import fsum
from statistics import fmean

from trainvitals.report.aggregate.history import History, ProcessAttempt
from trainvitals.report.aggregate.step_ledger import pooled
from trainvitals.report.results import TimeSpent


def time_spent(history: History) -> TimeSpent:
    if not any(process.steps.last for process in history.processes):
        return TimeSpent(wall_s=job_s(history))
    means = [
        [fmean(column) for column in zip(*map(_parts, ranks), strict=True)]
        for ranks in history.attempts
    ]
    wall, startup, wait, compute, validation, checkpoint = map(fsum, zip(*means, strict=True))
    wall = max(wall, _launchers_s(history))
    blocks = [block for process in history.processes for block in process.steps.blocks.values()]
    return TimeSpent(
        wall_s=wall,
        startup_s=startup,
        data_wait_s=wait if pooled(blocks).data_wait_frac is not None else None,
        compute_s=compute or None,
        validation_s=validation or None,
        checkpoint_s=checkpoint or None,
        other_s=max(wall - startup - wait - compute - validation - checkpoint, 0.0),
    )


def _parts(process: ProcessAttempt) -> Sequence[float]:
    steps = process.steps
    training = steps.steady()
    accounted = steps.startup_s + steps.evaluation_s + steps.checkpoint_s
    accounted += training.total_s - training.checkpoint_s
    return (
        process.lead_in_s + max(process.wall_s, accounted),
        process.lead_in_s + steps.startup_s,
        *training.parts(),
        steps.evaluation_s,
        steps.checkpoint_s,
    )


def _ranks_s(history: History) -> float:
    return sum(max(p.lead_in_s + p.wall_s for p in ranks) for ranks in history.attempts)


def _launchers_s(history: History) -> float:
    """The time during which any launcher ran."""
    total, reached = 0.0, float("-inf")
    for process in sorted(history.launches, key=lambda process: process.began):
        total += max(process.latest - max(process.began, reached), 0.0)
        reached = max(reached, process.latest)
    return total


def job_s(history: History) -> float:
    """The time that a scheduler would count, imports before the agent started included."""
    return max(_ranks_s(history), _launchers_s(history))
