"""What a second of the host's time is worth, given what goes on beside it."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from trainvitals.report.rules.costs.places import seconds_of
from trainvitals.report.rules.costs.registry import HOST_CAUSES, CostRule, Saving, claimed_s
from trainvitals.report.rules.costs.window import evaluation_of, ranks_of, totals_of
from trainvitals.report.rules.summary import RunSummary

_STARVED_FRAC = 0.1


def unclaimed_idle_s(run: RunSummary, earlier: Sequence[Saving]) -> float:
    """The most that a quicker host could still save. A GPU works on while its host is busy."""
    block = run.pace.all
    if block.untimed_device:
        return 0.0
    if block.idle is None:
        return math.inf
    idle_s = (block.idle.between + (block.idle.inside or 0.0)) * run.pace.seconds
    evaluations = map(evaluation_of, ranks_of(run))
    idle_s += max((each.overhead_frac * each.total_s for each in evaluations), default=0.0)
    return idle_s - claimed_s(earlier, *HOST_CAUSES, "sync", "launch")


def host_savings(find: Callable[[RunSummary], Iterable[Saving]]) -> CostRule:
    """Makes a cost's rule of a function that finds seconds on the training thread."""

    @functools.wraps(find)
    def rule(run: RunSummary, earlier: Sequence[Saving]) -> Iterator[Saving]:
        left_s = unclaimed_idle_s(run, earlier)
        for saving in find(run):
            seconds = min(saving.seconds, left_s)
            if seconds > 0:
                left_s -= seconds
                yield saving._replace(seconds=seconds, masked=_workers_set_the_pace(run))

    return rule


def interrupting_s(run: RunSummary, activity: str, *, training: bool = True) -> float:
    """The collections and compilations that the step events count as part of an activity."""
    return seconds_of(
        total
        for cause in ("gc", "recompile")
        for total in totals_of(run, cause, sampled=False)
        if total.inside == activity and (total.stage in ("train", None)) == training
    )


def _workers_set_the_pace(run: RunSummary) -> bool:
    """If so, a quicker step would only wait longer for its batch."""
    loader, block = run.history.main[0].loader, run.pace.all
    steady_frac = block.starved_frac - block.share(block.epoch_wait_s)
    return bool(loader and loader.workers) and steady_frac >= _STARVED_FRAC
