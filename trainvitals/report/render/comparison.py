"""Runs side by side, each against the first."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trainvitals.pipeline.figures import figures_of
from trainvitals.report.aggregate.readings import average, highest
from trainvitals.report.render.sentences import VERDICT_NAMES
from trainvitals.report.results import Report, TimeSpent
from trainvitals.report.units import (
    ABSENT,
    duration,
    number,
    one_line,
    quantity,
    size,
    spelled,
)

_NOISE_FRAC = 0.05  # of a figure; for a figure that is a share, five points
_SHOWN_METRICS = 6
_ALWAYS_SHOWN = ("samples_per_s", "data_wait_frac", "wall_s")

Value = bool | int | float | str | None


class Difference(msgspec.Struct, kw_only=True):
    """A figure on which runs differ."""

    name: str
    values: list[Value]  # one for each run


class Comparison(msgspec.Struct, kw_only=True):
    """The result of `compare`."""

    speedups: list[float | None]  # each run's throughput over the first's
    differences: list[Difference]
    runs: list[Report]


@dataclass(frozen=True)
class _Row:
    """One row of a comparison."""

    name: str
    label: str
    of: Callable[[Report], Value]
    spell: Callable[[Any], str] = number
    always: bool = False  # shown even where the runs agree


def _exact(value: Value) -> str:
    return f"{value:.5g}" if isinstance(value, float) else one_line(str(value), 40)


def _joined(names: set[str]) -> str:
    return ", ".join(sorted(names))


def _declared(struct: type, part_of: Callable[[Report], object]) -> Iterator[_Row]:
    for name, figure in figures_of(struct).items():

        def value(report: Report, name: str = name) -> Any:
            return getattr(part_of(report), name)

        label = f"time in {figure.label}" if figure.adds == "part" else figure.label
        yield _Row(name, label, value, partial(spelled, unit=figure.unit), name in _ALWAYS_SHOWN)


_FIGURES = (
    _Row("status", "status", lambda r: r.status, str),
    _Row("verdict", "verdict", lambda r: r.verdict, VERDICT_NAMES.__getitem__, always=True),
    *_declared(Report, lambda report: report),
    *_declared(TimeSpent, lambda report: report.time),
    _Row(
        "step_s", "mean step", lambda r: r.step_time.mean_s if r.step_time else None, duration, True
    ),
    _Row("step_p99_s", "p99 step", lambda r: r.step_time.p99_s if r.step_time else None, duration),
    _Row("parameters", "parameters", lambda r: r.model.parameters if r.model else None, quantity),
    _Row("gpu", "GPU", lambda r: _joined({g.name or "?" for g in r.gpus}) or None, _exact),
    _Row("gpu_util_pct", "GPU utilisation, %", lambda r: average(g.util_pct for g in r.gpus)),
    _Row("gpu_memory_bytes", "peak GPU memory", lambda r: _peak_bytes(r.gpus), size),
    _Row("cpus_used", "CPUs used", lambda r: highest(host.cpus_used for host in r.hosts)),
    _Row("host_memory_bytes", "peak host memory", lambda r: _peak_bytes(r.hosts), size),
    _Row(
        "findings",
        "findings",
        lambda r: _joined({finding.code for finding in r.findings}) or "none",
        one_line,
    ),
)


def _peak_bytes(uses: Sequence[Any]) -> int | None:
    return highest(use.peak_memory_bytes for use in uses)


def _metric_figures(reports: Sequence[Report]) -> Iterator[_Row]:
    for name in dict.fromkeys(name for report in reports for name in report.metrics):

        def last(report: Report, name: str = name) -> Value:
            return report.metrics.get(name)

        yield _Row(f"metrics.{name}", f"last {one_line(name, 30)}", last, _exact)


def _differ(name: str, values: Sequence[Value]) -> bool:
    numbers = [value for value in values if isinstance(value, int | float)]
    measured = name.endswith(("_s", "_frac", "_pct", "_bytes", "_j", "_hours", "_used"))
    if len(numbers) < len(values) or not measured or name.startswith("metrics."):
        return len(set(values)) > 1
    scale = 1.0 if name.endswith("_frac") else max(map(abs, numbers))
    return max(numbers) - min(numbers) > scale * _NOISE_FRAC


def _speedup(report: Report, first: Report) -> float | None:
    if report.samples_per_s and first.samples_per_s:
        return report.samples_per_s / first.samples_per_s
    # Without sample counts, steps compare only if they do the same work.
    alike = (report.batch_size, report.ranks) == (first.batch_size, first.ranks)
    if alike and report.step_time and first.step_time and report.step_time.mean_s > 0:
        return first.step_time.mean_s / report.step_time.mean_s
    return None


def compare(reports: Sequence[Report]) -> Comparison:
    figures = [
        Difference(name=figure.name, values=[figure.of(report) for report in reports])
        for figure in (*_FIGURES, *_metric_figures(reports))
    ]
    return Comparison(
        speedups=[_speedup(report, reports[0]) for report in reports],
        differences=[figure for figure in figures if _differ(figure.name, figure.values)],
        runs=list(reports),
    )


def _short_names(reports: Sequence[Report]) -> list[str]:
    """The folders, less the parents that they share and Lightning's last `vitals`."""
    paths = [Path(os.path.abspath(report.dir)) for report in reports]
    if all(path.name == "vitals" for path in paths):
        paths = [path.parent for path in paths]
    try:
        shared = os.path.commonpath([path.parent for path in paths])
    except ValueError:  # on different drives
        return [one_line(str(path)) for path in paths]
    return [one_line(str(path.relative_to(shared))) for path in paths]


def print_comparison(comparison: Comparison, console: Console) -> None:
    runs, names = comparison.runs, _short_names(comparison.runs)
    differing = {difference.name for difference in comparison.differences}
    metrics = [figure for figure in _metric_figures(runs) if figure.name in differing]
    table = Table(box=None, pad_edge=False, padding=(0, 2))
    table.add_column(style="bold", overflow="fold")
    for name in names:
        table.add_column(Text(name), justify="right", overflow="fold")
    for figure in (*_FIGURES, *metrics[:_SHOWN_METRICS]):
        values = [figure.of(report) for report in runs]
        if figure.name in differing or (figure.always and set(values) != {None}):
            cells = [ABSENT if value is None else figure.spell(value) for value in values]
            table.add_row(figure.label, *cells)
    console.print(table)
    if len(metrics) > _SHOWN_METRICS:
        console.print(f"{len(metrics) - _SHOWN_METRICS} more metrics differ; see --json.")
    console.print()
    for name, speedup in zip(names[1:], comparison.speedups[1:], strict=True):
        if speedup is None:
            console.print(f"The speed of {name} cannot be compared with that of {names[0]}.")
        elif abs(speedup - 1) <= _NOISE_FRAC:
            console.print(f"{name} trains about as fast as {names[0]}.", style="bold")
        else:
            console.print(f"{name} trains {speedup:.2f}x as fast as {names[0]}.", style="bold")
    for name, report in zip(names, runs, strict=True):
        for problem in report.problems:
            console.print(f"{name}: {one_line(problem)}")
