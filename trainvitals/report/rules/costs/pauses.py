"""Long steps that no other cost explains."""

from collections.abc import Iterator, Sequence

from trainvitals.pipeline.events import LONG_STEP_FACTOR, LONG_STEP_S
from trainvitals.report.rules.costs.places import sampled_place, seconds_of
from trainvitals.report.rules.costs.registry import Saving, cost
from trainvitals.report.rules.costs.window import totals_of
from trainvitals.report.rules.costs.worth import unclaimed_idle_s
from trainvitals.report.rules.summary import RunSummary
from trainvitals.report.units import duration, plural

_RARE_FRAC = 0.1  # more long steps than this are the job's own work, as with long sequences


@cost
def pause(run: RunSummary, earlier: Sequence[Saving]) -> Iterator[Saving]:
    if not run.pace.enough or (usual := run.pace.step_time()) is None:
        return
    ranks, limit_s = len(run.pace.by_rank), max(LONG_STEP_S, LONG_STEP_FACTOR * usual.p50_s)
    count, long_s = run.pace.longer_than(limit_s)
    if not 0 < count <= _RARE_FRAC * run.pace.all.batches:
        return
    excess_s = (long_s - count * usual.p50_s) / ranks
    # Other costs may lie in the long steps or outside them. The samples tell which, beyond the
    # ordinary work that follows such a cost, and that is overdue as well.
    ordinary_s = count * usual.p50_s / ranks
    overdue_s = (long_s - count * limit_s) / ranks - ordinary_s
    seen_s = seconds_of(totals_of(run, "pause")) - ordinary_s
    unexplained_frac = min(seen_s / overdue_s, 1.0) if overdue_s > 0 else 0.0
    others_s = sum(saving.seconds for saving in earlier if saving.cause != "startup")
    others_s += run.pace.all.optimizer_s / ranks  # with accumulation, only some batches have it
    seconds = max(excess_s - others_s, excess_s * unexplained_frac)
    yield Saving(
        min(seconds, unclaimed_idle_s(run, earlier)),
        "Look at what only some steps do, such as evaluating or saving, or at what else runs on "
        "the node.",
        sampled_place(run, "pause"),
        f"{plural(max(round(count / ranks), 1), 'step')} of {duration(long_s / count)}",
    )
