"""Points each finding at the chart that shows it, with what it names and when it began."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate
from statistics import median
from typing import NamedTuple

from trainvitals.report.render.page.charts import gpu_label, host_label
from trainvitals.report.render.page.drawing import Chart, Drawing, Line, Mark, moment
from trainvitals.report.render.page.timeline import Timeline
from trainvitals.report.render.sentences import finding_title
from trainvitals.report.results import Finding, Report
from trainvitals.report.units import duration

Curve = list[tuple[float, float]]  # times and values
Onset = Callable[[Curve], float | None]

_FEWEST_POINTS = 3  # on each side of a change
_EXPLAINED_FRAC = 0.5  # of the variance, by one change of level
_FLOOR_FRAC = 0.02  # of a climb
_MOST_PEERS = 16


class Focus(NamedTuple):
    """Where a reader should look."""

    chart: str | None
    time: float | None


def _rise(curve: Curve) -> float | None:
    """When the level rose, if one lasting rise explains most of how it varies."""
    count = len(curve)
    if count < 2 * _FEWEST_POINTS:
        return None
    mean = sum(value for _, value in curve) / count
    below = list(accumulate(mean - value for _, value in curve))
    explained, split = max(
        (max(below[size - 1], 0.0) ** 2 * count / (size * (count - size)), size)
        for size in range(_FEWEST_POINTS, count - _FEWEST_POINTS + 1)
    )
    variance = sum((value - mean) ** 2 for _, value in curve)
    return curve[split][0] if explained > max(variance * _EXPLAINED_FRAC, 1e-12) else None


def _fall(curve: Curve) -> float | None:
    return _rise([(time, -value) for time, value in curve])


def _first_above_zero(curve: Curve) -> float | None:
    return next((time for time, value in curve if value > 0), None)


def _first_increase(curve: Curve) -> float | None:
    return next((time for time, value in curve if value > curve[0][1]), None)


def _climb(curve: Curve) -> float | None:
    """The last time that it stood at its floor."""
    floor = min(value for _, value in curve)
    near = floor + (curve[-1][1] - floor) * _FLOOR_FRAC
    return max(time for time, value in curve if value <= max(near, floor))


# A finding that is not listed is marked on every chart, at the step that its evidence gives.
_SHOWN_IN: dict[str, tuple[str, Onset]] = {
    "starved": ("parts", _rise),
    "idle_gpu": ("gpu:util_pct", _fall),
    "thermal_throttling": ("gpu:throttled_pct", _first_above_zero),
    "power_throttling": ("gpu:sm_clock_mhz", _fall),
    "shared_gpu": ("gpu:other_processes", _first_above_zero),
    "gpu_errors": ("gpu:ecc_uncorrected", _first_increase),
    "gpu_memory_creep": ("gpu:memory_used_bytes", _climb),
    "host_memory_creep": ("host:memory", _climb),
    "straggler": ("rank:own_compute_s", _rise),
    "rank_pauses": ("rank:other_s", _rise),
    "dead_rank": ("rank:own_compute_s", lambda curve: curve[-1][0]),
    "slowdown": ("step_time", _rise),
    "slow_checkpoints": ("step_time", lambda curve: None),
}


def point_out(finding: Finding, report: Report, timeline: Timeline, drawing: Drawing) -> Focus:
    """Adds the finding's highlights and its mark to the drawing."""
    chart_id, onset = _SHOWN_IN.get(finding.code, (None, None))
    if finding.code == "straggler" and report.straggler_cause == "loader":
        chart_id = "rank:data_wait_s"
    elif "metric" in finding.evidence:
        chart_id = f"metric:{finding.evidence['metric']}"
    charts = {chart.id: chart for chart in drawing.charts}
    chart, title = charts.get(chart_id or ""), finding_title(finding)
    names = _names(finding, report) or _named_in_message(finding, chart)
    # What is named stands out on every chart of its kind.
    for each in drawing.charts:
        for line in each.lines if len(each.lines) > 1 else ():
            line.named = line.named or line.label in names
    time, verb = _time_of_step(finding, charts.get(drawing.steps_from or "")), "from"
    if chart is not None and chart.lines and onset is not None:
        named = next((line for line in chart.lines if line.label in names), None)
        if time is None and (named or chart.style != "heat"):
            time = onset(_curve(chart, named or chart.lines[0]))
        since = "" if time is None else f", from {duration(time)} into the run"
        chart.findings.append(f"{title}{f': {named.label}' if named else ''}{since}")
    elif time is None:
        time, verb = _time_reported(finding, timeline), "reported at"
    if time is not None:
        detail = f"{title} ({verb} here): {finding.message}"
        drawing.marks.append(Mark(kind="finding", label=title, start=moment(time), detail=detail))
    return Focus(chart.id if chart else None, time)


def _names(finding: Finding, report: Report) -> set[str]:
    """The labels of the lines that a finding is about."""
    evidence = finding.evidence
    if finding.code == "starved":
        return {"data wait"}
    if "gpu" in evidence:
        return {
            gpu_label(gpu, report)
            for gpu in report.gpus
            if gpu.index == evidence["gpu"] and evidence.get("host", gpu.host) == gpu.host
        }
    if "rank" in evidence and "attempt" not in evidence:  # else it is only the rank that told
        return {f"rank {evidence['rank']}"}
    return {host_label(str(evidence["host"]))} if "host" in evidence else set()


def _named_in_message(finding: Finding, chart: Chart | None) -> set[str]:
    return {
        line.label
        for line in (chart.lines if chart and len(chart.lines) > 1 else ())
        if re.search(rf" on {re.escape(line.label)}(?![\w-])", finding.message)
    }


def _points(line: Line) -> Curve:
    return [(point[0] or 0.0, point[1] or 0.0) for stroke in line.strokes for point in stroke]


def _curve(chart: Chart, line: Line) -> Curve:
    """A rank is set against its peers, since all of them may speed up or slow down together."""
    if not chart.id.startswith("rank:") or len(chart.lines) < 2:
        return _points(line)
    peers = [_points(other) for other in chart.lines[: _MOST_PEERS + 1] if other is not line]
    return [
        (time, value - median(_value_at(peer, time) for peer in peers))
        for time, value in _points(line)
    ]


def _value_at(curve: Sequence[tuple[float, float]], time: float) -> float:
    return curve[min(bisect_left(curve, (time,)), len(curve) - 1)][1]


def _time_of_step(finding: Finding, steps: Chart | None) -> float | None:
    """In the last attempt that reached the step which the evidence names."""
    step = finding.evidence.get("first_step", finding.evidence.get("step"))
    if steps is None or not steps.lines or not isinstance(step, int):
        return None
    for stroke in reversed(steps.lines[0].strokes):
        counted = [(point[3], point[2] or 0, point[0]) for point in stroke if point[3] is not None]
        if counted and counted[0][0] - counted[0][1] < step <= counted[-1][0]:
            return next(time for reached, _, time in counted if reached >= step)
    return None


def _time_reported(finding: Finding, timeline: Timeline) -> float | None:
    return min(
        (
            timeline.clock.at(process, event.time)
            for process in timeline.clock.shift_of
            for event in process.findings.values()
            if event.code == finding.code and event.message == finding.message
        ),
        default=None,
    )
