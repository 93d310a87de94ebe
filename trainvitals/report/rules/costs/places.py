"""Names a line from stack samples, where there are enough of them to be sure."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from trainvitals.pipeline.events import CostEvent
from trainvitals.report.results import Where
from trainvitals.report.rules.costs.window import ranks_of
from trainvitals.report.rules.summary import RunSummary

FEWEST_SAMPLES = 8
_FUNCTION_FRAC = 0.3  # of all the samples, those in libraries included
_LINE_FRAC = 0.15


def where_of(total: CostEvent) -> Where | None:
    if total.file is None or total.line is None or total.function is None:
        return None
    return Where(file=total.file, line=total.line, function=total.function)


def by_function(totals: Iterable[CostEvent]) -> list[list[CostEvent]]:
    """The totals that have a place, grouped by their function. The slowest comes first."""
    groups = defaultdict(list)
    for total in totals:
        if where_of(total):
            groups[total.file, total.function].append(total)
    return sorted(groups.values(), key=lambda group: -seconds_of(group))


def seconds_of(totals: Iterable[CostEvent]) -> float:
    return sum(total.seconds for total in totals)


def line_shares(totals: Sequence[CostEvent]) -> dict[Where, float]:
    """Each line's share of all the time in `totals`, the largest first."""
    whole_s = seconds_of(totals)
    shares: defaultdict[Where, float] = defaultdict(float)
    for total in totals:
        if where := where_of(total):
            shares[where] += total.seconds / whole_s
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def slowest_line(totals: Sequence[CostEvent], fewest: int = FEWEST_SAMPLES) -> Where | None:
    """The slowest line of the slowest function, unless the time is spread or seldom seen."""
    whole_s, functions = seconds_of(totals), by_function(totals)
    if not functions or seconds_of(functions[0]) < _FUNCTION_FRAC * whole_s:
        return None
    line = next(iter(line_shares(functions[0])))
    samples: Counter[Where | None] = Counter()
    for total in functions[0]:
        samples[where_of(total)] += total.samples or 0
    sure = samples[line] >= fewest and line_shares(totals)[line] >= _LINE_FRAC
    return line if sure else None


def sampled(run: RunSummary, cause: str) -> list[CostEvent]:
    """A cause's sampled totals, over all ranks."""
    totals = (process.costs.totals(cause) for rank in ranks_of(run) for process in rank)
    return [total for own in totals for total in own if total.samples]


def sampled_place(run: RunSummary, cause: str) -> Where | None:
    return slowest_line(sampled(run, cause))
