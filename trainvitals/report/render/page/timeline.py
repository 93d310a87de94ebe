"""A second pass over a run's events, which keeps what the charts need.

The first pass has told how long the run is and how many lines there will be, so the room in the
page can be shared out before the first event is read.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any

import msgspec

from trainvitals.pipeline.encoding import NON_FINITE
from trainvitals.pipeline.events import (
    Event,
    GpuEvent,
    HostEvent,
    MetricsEvent,
    StepEvent,
    kind_of,
)
from trainvitals.pipeline.figures import Figure, figures_of
from trainvitals.report.aggregate.history import History, ProcessAttempt
from trainvitals.report.aggregate.track import Reading, Stretch, Track
from trainvitals.report.read.reader import OnProgress, read_again
from trainvitals.report.render.page.clock import RunClock
from trainvitals.report.results import Report

MOST_METRIC_CHARTS = 24
STEP_PARTS = {name: f for name, f in figures_of(StepEvent).items() if f.adds == "part"}
GPU_STEP_PARTS = {name: figures_of(StepEvent)[name] for name in ("gpu_busy_s", "gpu_idle_s")}
# These are charted only if they were ever above zero.
GPU_TROUBLES = {
    "throttled_pct": Figure("GPU throttled by heat or its power supply", "%"),
    **{name: figures_of(GpuEvent)[name] for name in ("other_processes", "ecc_uncorrected")},
}
GPU_FIGURES = {name: f for name, f in figures_of(GpuEvent).items() if f.charted} | GPU_TROUBLES
RANK_FIGURES = {
    "data_wait_s": Figure("data wait on each rank", "s"),
    "own_compute_s": Figure("compute on each rank, less the backward pass", "s"),
    "other_s": Figure("time outside the model on each rank", "s"),
}

_HOST_FIGURES = ("cpus_used", "memory_used_bytes", "memory_charged_bytes")
_THROTTLED = frozenset({"software_thermal", "hardware_thermal", "power_brake", "hardware_slowdown"})
_FINEST, _COARSEST = 4096, 16  # cells of one line
# Cells for each group of charts. One takes up to 80 bytes.
_METRIC_CELLS, _GPU_CELLS, _HOST_CELLS, _RANK_CELLS = 12_288, 10_240, 4096, 6144
_MOST_MARKS = 500
_SLOWEST_BATCHES = 200
_LARGEST_METRIC = 1e290  # so that sums stay finite

GpuKey = str | tuple[str | None, int]


def metric_names(report: Report) -> list[str]:
    """Those that are numbers, less the `epoch` that Lightning adds to every row."""
    return [
        name
        for name, value in report.metrics.items()
        if name != "epoch" and (not isinstance(value, str) or value in NON_FINITE)
    ]


class Timeline:
    """A run's readings along its run time. Steps and metrics are those of the first rank."""

    def __init__(
        self, report: Report, history: History, metrics: Sequence[str], finest: int = _FINEST
    ) -> None:
        self.history = history
        self.clock = RunClock(history)

        def tracks(cells: int, lines: int = 1) -> defaultdict[Any, Track]:
            most = min(max(cells // max(lines, 1), _COARSEST), finest)
            return defaultdict(partial(Track, most, self.clock.span_s))

        ranks = max(map(len, history.attempts), default=0)
        self.steps: defaultdict[str, Track] = tracks(finest)
        self.spans: defaultdict[str, Track] = tracks(_MOST_MARKS)  # their lengths, at their ends
        self.metrics: defaultdict[str, Track] = tracks(_METRIC_CELLS, len(metrics))
        self.not_finite: defaultdict[tuple[str, str], Track] = tracks(_MOST_MARKS, len(metrics))
        self.gpus: defaultdict[tuple[str, GpuKey], Track] = tracks(_GPU_CELLS, len(report.gpus) * 5)
        self.hosts: defaultdict[tuple[str, ProcessAttempt], Track] = tracks(_HOST_CELLS, ranks * 3)
        self.ranks: defaultdict[tuple[str, int], Track] = tracks(_RANK_CELLS, ranks * 3)
        self.slowest: list[Reading] = []
        self._metric_names = frozenset(metrics)
        self._rank_counts = {ranks[0]: len(ranks) for ranks in history.attempts}
        self._several_ranks = ranks > 1
        self._started: set[ProcessAttempt] = set()
        self._open_span: tuple[ProcessAttempt, float, StepEvent] | None = None

    def read(self, progress: OnProgress | None = None, *, first_rank_only: bool = False) -> None:
        leading = {id(process.folder) for process in self._rank_counts}
        folders = [f for f in self.history.folders if id(f) in leading or not first_rank_only]
        for folder, events in read_again(folders, progress):
            for attempt, own in groupby(events, attrgetter("attempt")):
                if (process := folder.processes.get(attempt)) in self.clock.shift_of:
                    self._extend(process, list(own))
        self._close_span()

    def _extend(self, process: ProcessAttempt, events: list[Event]) -> None:
        if process.folder.live:  # it has written more since the first pass
            events = [event for event in events if event.time <= process.latest]
        by_type: defaultdict[type[Event], list[Any]] = defaultdict(list)
        for event in events:
            by_type[type(event)].append(event)
        takers: dict[str, Callable[[ProcessAttempt, list[Any]], None]] = {
            "step": self._add_batches,
            "metrics": self._add_metrics,
            "gpu": self._add_gpu_polls,
            "host": self._add_host_polls,
        }
        for event_type, own in by_type.items():
            if take := takers.get(kind_of(event_type)):
                take(process, own)

    def _stretch(self, process: ProcessAttempt) -> Stretch:
        return self.clock.sitting_of[process], -1 if process.folder.launcher else process.attempt

    def _times(self, process: ProcessAttempt, events: Sequence[Event]) -> list[float]:
        shift = self.clock.shift_of[process]
        return [event.time + shift for event in events]

    def _add_batches(self, process: ProcessAttempt, batches: list[StepEvent]) -> None:
        leads = process in self._rank_counts
        if process not in self._started:
            # What an attempt's first batch counts as other time is start-up, and no part of a step.
            self._started.add(process)
            first = batches[0] = msgspec.structs.replace(batches[0], other_s=None)
            if leads:
                self._add_span("start-up", process, process.began, first.time - first.wall_s, first)
        training = [batch for batch in batches if batch.stage == "train"]
        stretch, times = self._stretch(process), self._times(process, training)
        if self._several_ranks:
            for name in RANK_FIGURES:
                values = list(map(_READERS.get(name) or attrgetter(name), training))
                self.ranks[name, process.rank].extend(stretch, times, values, training)
        if not leads:
            return
        lengths = [batch.wall_s for batch in training]
        self.steps["wall_s"].extend(stretch, times, [s or None for s in lengths], training)
        for name in (*STEP_PARTS, *GPU_STEP_PARTS):
            self.steps[name].extend(stretch, times, list(map(attrgetter(name), training)), training)
        self._keep_slowest(times, lengths, training)
        if len(training) < len(batches):
            times, lengths = self._times(process, batches), [batch.wall_s for batch in batches]
        self._add_throughput(process, batches, times, lengths)
        self._add_spans(process, batches)

    def _keep_slowest(
        self, times: list[float], lengths: list[float], batches: list[StepEvent]
    ) -> None:
        """A cell keeps one extreme, and two long steps can be neighbours."""
        bar = self.slowest[-1].value if len(self.slowest) == _SLOWEST_BATCHES else 0.0
        slow = [
            Reading(length, times[index], batches[index].step, batches[index])
            for index, length in enumerate(lengths)
            if length > bar
        ]
        if slow:
            self.slowest = heapq.nlargest(
                _SLOWEST_BATCHES, self.slowest + slow, key=attrgetter("value")
            )

    def _add_throughput(
        self,
        process: ProcessAttempt,
        batches: list[StepEvent],
        times: list[float],
        lengths: list[float],
    ) -> None:
        """Weighted by time, so that any mean is work over elapsed time, validation included."""
        ranks = self._rank_counts[process]
        counted = process.steps.lately().samples_per_s is not None
        rates = [
            None
            if length <= 0 or (counted and batch.samples is None and batch.stage == "train")
            else (batch.stage == "train")
            * ((batch.samples or 0) * ranks if counted else 1)
            / length
            for batch, length in zip(batches, lengths, strict=True)
        ]
        track = self.steps["samples/s" if counted else "batches/s"]
        if process.trained:
            track.extend(self._stretch(process), times, rates, batches, lengths)

    def _add_spans(self, process: ProcessAttempt, batches: list[StepEvent]) -> None:
        for stage, group in groupby(batches, attrgetter("stage")):
            own, span = list(group), self._open_span
            if span and span[0] is process and span[2].stage == stage:
                self._open_span = process, span[1], own[-1]
                continue
            self._close_span()
            if stage != "train":
                self._open_span = process, own[0].time - own[0].wall_s, own[-1]
        for batch in batches:
            if batch.checkpoint_s:  # it was saved in the gap before this batch
                began = max(batch.time - batch.wall_s, process.began)
                self._add_span("checkpoint", process, began, began + batch.checkpoint_s, batch)

    def _close_span(self) -> None:
        if self._open_span:
            process, began, last = self._open_span
            self._add_span(last.stage, process, began, last.time, last)
            self._open_span = None

    def _add_span(
        self, kind: str, process: ProcessAttempt, began: float, ended: float, batch: StepEvent
    ) -> None:
        if ended > began:
            time = self.clock.at(process, ended)
            self.spans[kind].extend(self._stretch(process), [time], [ended - began], [batch])

    def _add_metrics(self, process: ProcessAttempt, rows: list[MetricsEvent]) -> None:
        if process not in self._rank_counts:
            return
        stretch, times = self._stretch(process), self._times(process, rows)
        for name in self._metric_names & set().union(*(row.values for row in rows)):
            logged = [row.values.get(name) for row in rows]
            numbers = [
                None if v is None or isinstance(v, str) or abs(v) > _LARGEST_METRIC else float(v)
                for v in logged
            ]
            self.metrics[name].extend(stretch, times, numbers, rows)
            for spelling in NON_FINITE.keys() & set(logged):
                # The lowest of these values is the first, so each cell knows when it began.
                own = [t if v == spelling else None for t, v in zip(times, logged, strict=True)]
                self.not_finite[name, spelling].extend(stretch, times, own, rows)

    def _add_gpu_polls(self, process: ProcessAttempt, polls: list[GpuEvent]) -> None:
        by_device: defaultdict[GpuKey, list[GpuEvent]] = defaultdict(list)
        for poll in polls:
            by_device[poll.uuid or (process.host, poll.index)].append(poll)
        stretch = self.clock.sitting_of[process], 0  # a launcher and its ranks poll the same GPUs
        for device, own in by_device.items():
            times = self._times(process, own)
            for name in GPU_FIGURES:
                values = list(map(_READERS.get(name) or attrgetter(name), own))
                self.gpus[name, device].extend(stretch, times, values, own)

    def _add_host_polls(self, process: ProcessAttempt, polls: list[HostEvent]) -> None:
        # The last poll of a command that has exited finds no process: that is not a reading.
        alive = [poll for poll in polls if poll.processes != 0]
        stretch, times = self._stretch(process), self._times(process, alive)
        for name in _HOST_FIGURES:
            values = list(map(attrgetter(name), alive))
            self.hosts[name, process].extend(stretch, times, values, alive)


def _own_compute_s(batch: StepEvent) -> float | None:
    """The backward pass waits for other ranks, so it hides which of them is slow."""
    return batch.compute_s and batch.compute_s - (batch.backward_s or 0.0)


def _throttled_pct(poll: GpuEvent) -> float | None:
    reasons = poll.throttle_reasons
    return None if reasons is None else 100.0 * (not _THROTTLED.isdisjoint(reasons))


_READERS: dict[str, Callable[[Any], float | None]] = {
    "own_compute_s": _own_compute_s,
    "throttled_pct": _throttled_pct,
}
