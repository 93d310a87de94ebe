"""What the training thread does apart from the model's work, timed exactly or sampled."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from trainvitals.pipeline.events import CostEvent
from trainvitals.report.aggregate.time_table import time_spent
from trainvitals.report.rules.costs.places import (
    FEWEST_SAMPLES,
    by_function,
    sampled_place,
    seconds_of,
    slowest_line,
    where_of,
)
from trainvitals.report.rules.costs.registry import Saving, cost
from trainvitals.report.rules.costs.window import evaluation_of, ranks_of, totals_of
from trainvitals.report.rules.costs.worth import host_savings, interrupting_s
from trainvitals.report.rules.summary import RunSummary
from trainvitals.report.units import duration, one_line, plural

_MOST_FUNCTIONS = 5
_NEGLIGIBLE_FRAC = 0.01
_LOGGER_METHODS = ("log_metrics", "save")


@cost
def startup(run: RunSummary, earlier: Sequence[Saving]) -> Iterator[Saving]:
    if run.history.judged and (seconds := time_spent(run.history).startup_s):
        lead_in_s = sum(max(p.lead_in_s for p in ranks) for ranks in run.history.attempts)
        if lead_in_s > seconds / 2:
            detail, action = "imports and set-up", "Prepare the data once, outside the job."
        else:
            detail, action = "the first batches", "Keep caches, such as the compiler's, on disk."
        yield Saving(seconds, f"{action} A longer job pays this only once.", detail=detail)


@cost
@host_savings
def recompile(run: RunSummary) -> Iterator[Saving]:
    timed, seen = (totals_of(run, "recompile", sampled=each) for each in (False, True))
    # torch's hooks leave out its search for the reason, which grows with each recompilation.
    stretch = max(seconds_of(seen) / seconds_of(timed), 1.0) if timed and _enough(seen) else 1.0
    for totals in _grouped(timed):
        reason = next((total.reason for total in reversed(totals) if total.reason), None)
        because = f"It recompiles because of: {one_line(reason, 160)}. " if reason else ""
        yield Saving(
            seconds_of(totals) * stretch,
            f"{because}Keep shapes and Python values the same from step to step, or compile with "
            "`dynamic=True`.",
            where_of(totals[0]),
            _how_often(totals, "compilation"),
        )


@cost
@host_savings
def gc(run: RunSummary) -> Iterator[Saving]:
    if timed := totals_of(run, "gc", sampled=False):
        called = seconds_of(totals_of(run, "gc", sampled=True)) > seconds_of(timed) / 2
        yield Saving(
            seconds_of(timed),
            "Call `gc.collect()` less often, or call `gc.freeze()` once after set-up."
            if called
            else "Call `gc.freeze()` once after set-up.",
            # One sample is proof here, since each was taken as that very call returned.
            slowest_line(totals_of(run, "gc", sampled=True), fewest=1) if called else None,
            _how_often(timed, "pause"),
        )


@cost
@host_savings
def checkpoint(run: RunSummary) -> Iterator[Saving]:
    timed_s = max((block.checkpoint_s for block in run.pace.by_rank.values()), default=0.0)
    timed_s += max((evaluation_of(rank).checkpoint_s for rank in ranks_of(run)), default=0.0)
    seen = totals_of(run, "checkpoint", sampled=True)
    yield Saving(
        timed_s - interrupting_s(run, "checkpoint") + (seconds_of(seen) if _enough(seen) else 0.0),
        "Save less often, to a faster disk, or in the background.",
        sampled_place(run, "checkpoint"),
    )


@cost
@host_savings
def callback(run: RunSummary) -> Iterator[Saving]:
    # What a hook spends waiting for the GPU is the GPU's work, which it would not save.
    waits = [total for cause in ("sync", "copy") for total in totals_of(run, cause) if total.inside]
    if run.pace.all.gpu.batches:  # its clock has left that out already
        waits = []
    for totals in _grouped(totals_of(run, "callback")):
        name = totals[0].name
        hook = (name or "").rpartition(".")[2]
        waiting_s = seconds_of(t for t in waits if name and (t.name or "").endswith(f".{hook}"))
        if totals[0].samples is None or _enough(totals):
            yield Saving(
                seconds_of(totals) - waiting_s,
                "Log less often, or use a logger that writes in the background."
                if hook in _LOGGER_METHODS
                else "Run it less often, or move its work to another thread.",
                where_of(totals[0]),
                name,
            )


@cost
@host_savings
def user_code(run: RunSummary) -> Iterator[Saving]:
    totals = totals_of(run, "user_code")
    spread: list[CostEvent] = []
    for place, function in enumerate(by_function(totals)):
        large = seconds_of(function) >= _NEGLIGIBLE_FRAC * run.pace.seconds
        if place < _MOST_FUNCTIONS and large and (where := slowest_line(function)):
            action = "Move this out of the step, or do it with tensor operations."
            yield Saving(seconds_of(function), action, where)
        else:
            spread += function
    if _enough(spread):
        action = "It is spread over many lines. A larger batch makes each of them count for less."
        yield Saving(seconds_of(spread), action)


def _enough(totals: Sequence[CostEvent]) -> bool:
    return sum(total.samples or 0 for total in totals) >= FEWEST_SAMPLES


def _grouped(totals: Sequence[CostEvent]) -> list[list[CostEvent]]:
    """By name and function, the largest first."""
    groups = defaultdict(list)
    for total in totals:
        groups[total.name, total.file, total.function].append(total)
    return sorted(groups.values(), key=lambda group: -seconds_of(group))


def _how_often(totals: Sequence[CostEvent], noun: str) -> str | None:
    count = sum(total.count or 0 for total in totals)
    return f"{plural(count, noun)} of {duration(seconds_of(totals) / count)}" if count else None
