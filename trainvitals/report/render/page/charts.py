"""A run's history as a few hundred points a chart, with every spike kept."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal

import msgspec

from trainvitals.pipeline.events import Event, GpuEvent, HostEvent
from trainvitals.pipeline.figures import Unit, figures_of
from trainvitals.report.aggregate.hardware import Hardware
from trainvitals.report.aggregate.history import History, ProcessAttempt
from trainvitals.report.aggregate.series import Bucket, Series
from trainvitals.report.aggregate.step_ledger import Block
from trainvitals.report.results import Report

_MOST_POINTS = 512
_MOST_GPU_LINES = 4
MOST_METRIC_CHARTS = 24

Strand = list[Bucket]  # one process's buckets, placed on the chart's x-axis


class Line(msgspec.Struct):
    """One line of a chart."""

    label: str
    values: list[float | None]
    low: list[float | None] | None = None
    high: list[float | None] | None = None


class Chart(msgspec.Struct):
    """One chart's data."""

    title: str
    unit: Unit
    axis: Literal["time", "step", "rank"]
    x: list[float]
    lines: list[Line]


def charts(report: Report, history: History) -> list[Chart]:
    clock = _Clock(history)
    hardware = Hardware(history)
    found = [
        *_step_charts(history, clock),
        _rank_chart(report),
        *_gpu_charts(hardware, clock),
        *_host_charts(history, hardware, clock),
        *_metric_charts(history),
    ]
    return [chart for chart in found if chart]


class _Clock:
    """Seconds of run time, with attempts end to end. Each process is read by its own clock."""

    def __init__(self, history: History) -> None:
        self._shifts: dict[ProcessAttempt, float] = {}
        elapsed = 0.0
        for ranks in history.attempts:
            self._shifts |= {process: elapsed - process.began for process in ranks}
            elapsed += max(process.wall_s for process in ranks)
        first_on_host: defaultdict[str | None, list[ProcessAttempt]] = defaultdict(list)
        for process in self._shifts:
            first_on_host[process.host].append(process)
        for launch in sorted(history.launches, key=lambda process: process.began):
            inside = (
                self._shifts[process]
                for process in first_on_host[launch.host]
                if launch.began <= process.began <= launch.latest
            )
            alongside = (
                shift
                for process, shift in self._shifts.items()
                if process.began <= launch.began <= process.latest
            )
            shift = next(inside, None) or next(alongside, elapsed - launch.began)
            self._shifts[launch] = shift
            elapsed = max(elapsed, launch.latest + shift)
        self._lead_s = -min((process.began + s for process, s in self._shifts.items()), default=0.0)

    def at(self, process: ProcessAttempt, time: float) -> float:
        return time + self._shifts[process] + self._lead_s

    def place(self, process: ProcessAttempt, series: Series) -> Strand:
        return [
            Bucket(
                self.at(process, b.start), self.at(process, b.end), b.count, b.total, b.low, b.high
            )
            for b in series.buckets
        ]


def _chart(
    title: str,
    unit: Unit,
    lines: Mapping[str, Sequence[Strand]],
    *,
    axis: Literal["time", "step"] = "time",
    ranges: bool = True,
) -> Chart | None:
    """Merges each line's strands on one grid. A range shows the extremes behind each mean."""
    strands = [strand for own in lines.values() for strand in own if strand]
    if not strands:
        return None
    places = sorted({bucket.middle for strand in strands for bucket in strand})
    points = min(max(map(len, strands)), _MOST_POINTS)
    width = (places[-1] - places[0]) / max(points - 1, 1)

    def snap(place: float) -> float:
        if len(places) <= points or not width:
            return place
        return places[0] + round((place - places[0]) / width) * width

    x = sorted(set(map(snap, places)))
    drawn = []
    for label, own in lines.items():
        cells: dict[float, Bucket] = {}
        for bucket in (bucket for strand in own for bucket in strand):
            empty = Bucket(0, 0, 0, 0, bucket.low, bucket.high)
            cells.setdefault(snap(bucket.middle), empty).absorb(bucket)
        if not cells:
            continue
        row = [cells.get(place) for place in x]
        line = Line(label, [_short(cell.mean) if cell else None for cell in row])
        if ranges and any(cell.low < cell.high for cell in cells.values()):
            line.low = [_short(cell.low) if cell else None for cell in row]
            line.high = [_short(cell.high) if cell else None for cell in row]
        drawn.append(line)
    return Chart(title, unit, axis, x, drawn)


def _short(value: float) -> float:
    return float(f"{value:.5g}")


def _step_charts(history: History, clock: _Clock) -> Iterator[Chart | None]:
    ranks_at = {ranks[0].attempt: len(ranks) for ranks in history.attempts}

    def strands(figure: Callable[[ProcessAttempt, Block], float | None]) -> list[Strand]:
        by_rank: defaultdict[int, Strand] = defaultdict(list)
        for process in (process for ranks in history.attempts for process in ranks):
            for block in process.steps.blocks.values():
                if (value := figure(process, block)) is not None:
                    at = clock.at(process, block.end)
                    total = value * block.batches
                    by_rank[process.rank].append(Bucket(at, at, block.batches, total, value, value))
        return list(by_rank.values())

    def wait_s(_: ProcessAttempt, block: Block) -> float | None:
        return block.wait_s / block.batches if block.timed_waits else None

    def other_s(_: ProcessAttempt, block: Block) -> float:
        return (block.total_s - block.wait_s - block.compute_s) / block.batches

    def idle_s(_: ProcessAttempt, block: Block) -> float | None:
        idle = block.gpu_idle_frac
        return None if idle is None else idle * block.total_s / block.batches

    def rate(process: ProcessAttempt, block: Block) -> float | None:
        return block.samples_per_s and block.samples_per_s * ranks_at[process.attempt]

    parts = {
        "compute": strands(lambda _, block: block.compute_s / block.batches),
        "data wait": strands(wait_s),
        "other": strands(other_s),
        "GPU idle": strands(idle_s),
    }
    yield _chart("Where a step goes", "s", parts, ranges=False)
    means, longest = strands(lambda _, b: b.step_s), strands(lambda _, b: b.longest_s)
    for mean_strand, longest_strand in zip(means, longest, strict=True):
        for mean, top in zip(mean_strand, longest_strand, strict=True):
            mean.high = top.high
    if chart := _chart("Step time", "s", {"mean": means}):
        chart.lines[0].low = None  # the quickest batch is not kept
        yield chart
    yield _chart("Throughput", "", {"samples/s": strands(rate)}, ranges=False) or _chart(
        "Throughput", "", {"batches/s": strands(lambda _, b: b.batches / b.total_s)}, ranges=False
    )


def _rank_chart(report: Report) -> Chart | None:
    ranks = report.per_rank
    if len(ranks) < 2:
        return None
    own = [rank.compute_s and rank.compute_s - (rank.backward_s or 0.0) for rank in ranks]
    lines = [
        Line("compute less backward", own),
        Line("data wait", [rank.data_wait_s for rank in ranks]),
        Line("backward", [rank.backward_s for rank in ranks]),
    ]
    lines = [line for line in lines if any(value is not None for value in line.values)]
    x: list[float] = [rank.rank for rank in ranks]
    return Chart("A step on each rank", "s", "rank", x, lines) if lines else None


def _charted(event_type: type[Event]) -> list[tuple[str, Unit, str]]:
    return [(f.heading, f.unit, name) for name, f in figures_of(event_type).items() if f.charted]


def _gpu_charts(hardware: Hardware, clock: _Clock) -> Iterator[Chart | None]:
    gpus = hardware.gpus
    apart = len(gpus) <= _MOST_GPU_LINES and len({gpu.index for gpu in gpus}) == len(gpus)
    for title, unit, name in _charted(GpuEvent):
        lines: defaultdict[str, list[Strand]] = defaultdict(list)
        for gpu in gpus:
            strand = [
                b for process, r in gpu.observations for b in clock.place(process, r.charted[name])
            ]
            lines[f"GPU {gpu.index}" if apart else f"mean of {len(gpus)} GPUs"].append(strand)
        yield _chart(title, unit, lines)


def _host_charts(history: History, hardware: Hardware, clock: _Clock) -> Iterator[Chart | None]:
    polled = [process for ranks in history.attempts for process in ranks]
    several = len(history.main) > 1
    if not any(process.host_readings.memory_bytes.buckets for process in polled):
        polled, several = history.launches, len(hardware.launcher_nodes) > 1
    for title, unit, name in _charted(HostEvent):
        by_folder: defaultdict[int, Strand] = defaultdict(list)
        for process in polled:
            by_folder[id(process.folder)] += clock.place(
                process, process.host_readings.charted[name]
            )
        yield _chart(
            title, unit, {"mean a process" if several else "job": list(by_folder.values())}
        )


def _metric_charts(history: History) -> Iterator[Chart | None]:
    by_name: defaultdict[str, Strand] = defaultdict(list)
    for ranks in history.attempts:
        for name, series in ranks[0].metrics.series.items():
            by_name[name] += series.buckets
    by_name.pop("epoch", None)  # Lightning's own addition to every row
    for name in list(by_name)[:MOST_METRIC_CHARTS]:
        yield _chart(name, "", {"value": [by_name[name]]}, axis="step")
