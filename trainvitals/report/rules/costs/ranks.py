"""What ranks cost each other: one that is always slow, or all of them in turn."""

from collections.abc import Iterator, Sequence

from trainvitals.report.rules.costs.registry import HOST_CAUSES, Saving, claimed_s, cost
from trainvitals.report.rules.findings import waiting
from trainvitals.report.rules.summary import RunSummary


@cost
def straggler(run: RunSummary, earlier: Sequence[Saving]) -> Iterator[Saving]:
    found = waiting.straggler(run) or waiting.rank_pauses(run)
    if found and (laggard := run.laggard):
        seconds = laggard.cost_frac * run.pace.seconds
        if laggard.cause != "loader" and laggard.slowdown is None:
            seconds -= claimed_s(earlier, *HOST_CAUSES)  # which were taken from the slowest rank
        yield Saving(seconds, found.action, detail=f"rank {laggard.process.rank}")


@cost
def imbalance(run: RunSummary, earlier: Sequence[Saving]) -> Iterator[Saving]:
    if waiting.can_tell(run) and (ranks := run.pace.lockstep):
        yield Saving(
            ranks.uneven_frac * run.pace.seconds - claimed_s(earlier, "gc", "recompile"),
            "Every step waits for the rank with most to do. Give the ranks equal work, as by "
            "packing sequences or grouping them by length.",
        )
