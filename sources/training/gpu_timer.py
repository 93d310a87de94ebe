"""Times batches on the GPU's own clock, since the host runs ahead of it."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

from msgspec.structs import replace

from trainvitals.pipeline.events import StepEvent
from trainvitals.pipeline.faults import Faults
from trainvitals.pipeline.plugins import Progress
from trainvitals.sources.training.gpu_queue import GpuQueue, holding_markers

_WORK = ("transfer", "compute", "forward", "backward", "optimizer")
_WITH_PHASES = {activity: activity for activity in ("data_wait", *_WORK)}
_WITHOUT_PHASES = _WITH_PHASES | dict.fromkeys(("forward", "backward", "optimizer"), "compute")
_BRIEF_S = 2e-4  # a gap this short on the host is not worth a marker
_CAUGHT_UP_S = 5e-4  # of queued work
_LONG_BATCH_S = 0.02  # from here on, markers for every phase cost next to nothing
_PHASES_EVERY = 8  # shorter batches
_MOST_STRETCHES = 2048  # in one batch
_CLOCK_DRIFT = 1e-4  # the most by which the GPU's clock may run slower than the host's

# What lies between two markers: the later marker, the stage, the activity, the host's seconds, how
# many of those were a brief gap before the activity, and whether the GPU had passed the earlier
# marker by then. Last come the spans in it that `exposed` was asked about.
_Span = tuple[float, float, Callable[[float], None]]  # its seconds, its end, and who asked
_Stretch = tuple[Any, str, str, float, float, bool | None, Sequence[_Span]]


@dataclass(slots=True)
class GpuTimes:
    """A batch's seconds on the GPU's clock, by activity. NaN stands for a lost stretch."""

    seconds: dict[str, float] = field(default_factory=dict)
    lead_s: float = 0.0
    optimizer_lead_s: float = math.inf

    def add(self, activity: str, seconds: float) -> None:
        self.seconds[activity] = self.seconds.get(activity, 0.0) + seconds

    def absorb(self, other: "GpuTimes | None") -> None:
        if other is not None:
            self.lead_s = max(self.lead_s, other.lead_s)
            self.optimizer_lead_s = min(self.optimizer_lead_s, other.optimizer_lead_s)
            for activity, seconds in other.seconds.items():
                self.add(activity, seconds)


class GpuTimer:
    """A chain of CUDA events, one wherever the host turns to another activity or stage.

    They are read on later batches, once the GPU has passed them. The time between two is what that
    activity cost the GPU: the work that it queued, and any wait for the host.
    """

    def __init__(
        self, device: int, progress: Progress, publish: Callable[[StepEvent], None], faults: Faults
    ) -> None:
        self._queue = GpuQueue(progress)
        self.waiting, self.poll, self.drain = (
            self._queue.waiting,
            self._queue.poll,
            self._queue.drain,
        )
        self._cuda = sys.modules["torch"].cuda
        self._device = device
        self._progress = progress
        self._publish = publish
        self._faults = faults
        self._pool: list[Any] = []
        # Where the host is.
        self._activities = _WITH_PHASES
        self._activity, self._stage = "unseen", ""
        self._marker: Any = None
        self._since = self._batch_ended = perf_counter()
        self._gap_s = 0.0
        self._transferred = False
        self._batches = 0
        self._stretches: list[_Stretch] = []
        self._spans: list[_Span] = []
        # How far the markers have been read.
        self._last_read: Any = None
        self._lead_s = 0.0
        self._unclaimed: defaultdict[str, GpuTimes] = defaultdict(GpuTimes)  # by stage
        holding_markers.add(self)

    def follow(self, activity: str, stage: str) -> None:
        """The host has turned to this activity, for this stage or, with "", for the next batch."""
        kind, ended = self._activities.get(activity, "other"), self._activity
        if activity == "transfer":
            self._transferred = True
        elif activity == "forward" and not self._transferred:
            # A plain loop copies its batch to the device before its first forward pass.
            self._transferred = True
            ended = "transfer" if ended == "compute" else ended
        if kind == ended and stage == self._stage:
            return
        now = perf_counter()
        host_s = now - self._since
        if ended == "other" and host_s < _BRIEF_S:
            self._gap_s = 0.0 if kind == "other" else host_s
        else:
            self._mark(ended, host_s)
            self._since, self._gap_s = now, 0.0
        self._activity, self._stage = kind, stage

    def exposed(self, seconds: float, tell: Callable[[float], None]) -> None:
        """Tells, once it is known, for how much of the host's last `seconds` the GPU had no work.

        A callback that reads a tensor seems slow, when it only waits for the step to finish.
        """
        if seconds < _BRIEF_S or self._activity != "other" or len(self._spans) >= _MOST_STRETCHES:
            tell(seconds)
        else:
            self._spans.append((seconds, perf_counter() - self._since, tell))

    def end_batch(self, stage: str) -> GpuTimes:
        """Returns the batch's times, which are filled in when the GPU gets there."""
        times = GpuTimes()
        self._claim(times, (stage, ""))
        self._transferred = False
        if stage == "train":
            now = perf_counter()
            self._batches += 1
            phases = now - self._batch_ended >= _LONG_BATCH_S or self._batches % _PHASES_EVERY == 0
            self._activities = _WITH_PHASES if phases else _WITHOUT_PHASES
            self._batch_ended = now
        return times

    def end_loop(self, stage: str, last_batch: GpuTimes) -> None:
        """A loop's closing work belongs to its last batch."""
        self._claim(last_batch, (stage,))

    def publish(self, event: StepEvent, times: GpuTimes) -> None:
        """Publishes `event` once its GPU times are known, or are known to be lost."""
        self._queue.add(None, partial(self._publish_timed, event, times))

    def close(self) -> None:
        try:
            self._queue.close()
        finally:
            self._marker = self._last_read = None
            self._pool, self._stretches, self._spans = [], [], []
            holding_markers.discard(self)

    def _mark(self, ended: str, host_s: float) -> None:
        cuda, previous = self._cuda, self._marker
        marker = passed = None
        if len(self._stretches) >= _MOST_STRETCHES:  # no batch has ended for very long
            self._claim(GpuTimes(), ())
        try:
            if not cuda.is_current_stream_capturing():
                if previous is not None and self._queue.on_training_thread():
                    passed = previous.query()
                fresh = self._pool.pop() if self._pool else cuda.Event(enable_timing=True)
                fresh.record(cuda.current_stream(self._device))
                marker = fresh
        except Exception as error:  # a failing GPU costs only its own figures
            self._faults.survived("GPU timing", error)
        self._marker = marker
        spans: Sequence[_Span] = ()
        if self._spans:
            spans, self._spans = self._spans, []
        self._stretches.append((marker, self._stage, ended, host_s, self._gap_s, passed, spans))

    def _claim(self, times: GpuTimes, stages: tuple[str, ...]) -> None:
        stretches, self._stretches = self._stretches, []
        last = next((stretch[0] for stretch in reversed(stretches) if stretch[0] is not None), None)
        self._queue.add(last, partial(self._read, stretches, times, stages))

    def _read(
        self, stretches: list[_Stretch], into: GpuTimes, stages: tuple[str, ...], reached: bool
    ) -> None:
        for marker, stage, activity, host_s, gap_s, passed, spans in stretches:
            before, self._last_read = self._last_read, marker
            gpu_s = _elapsed_s(before, marker) if reached else math.nan
            if before is not None and reached:
                self._pool.append(before)
            # The host's lead follows from both clocks. Each query corrects it for their drift.
            lead_s = self._lead_s
            if passed is not None:
                lead_s = min(lead_s, host_s) if passed else max(lead_s, host_s)
            self._lead_s = max(0.0, lead_s + gpu_s * (1 + _CLOCK_DRIFT) - host_s)  # 0 after a NaN
            for seconds, ended_s, tell in spans:
                tell(min(seconds, max(ended_s - lead_s, 0.0)))
            times = self._unclaimed[stage]
            times.lead_s = max(times.lead_s, lead_s)
            dry_s = min(gpu_s, max(gap_s - lead_s, 0.0))
            times.add("other", dry_s if dry_s > 0 else 0.0)
            times.add(activity, gpu_s - dry_s)
            if activity == "data_wait":  # the rest of a fetch is work that the loader queued
                times.add("starved", min(gpu_s - dry_s, max(host_s - lead_s - dry_s, 0.0)))
            elif activity in _WORK and activity != "transfer" and self._lead_s < _CAUGHT_UP_S:
                times.add("paced", gpu_s - dry_s)
            if activity == "optimizer":
                times.optimizer_lead_s = min(times.optimizer_lead_s, lead_s, self._lead_s)
        stretches.clear()  # a traceback may outlive this call
        for stage in stages:
            into.absorb(self._unclaimed.pop(stage, None))

    def _publish_timed(self, event: StepEvent, times: GpuTimes, _: bool) -> None:
        get = times.seconds.get
        figures = {"gpu_transfer_s": get("transfer"), "gpu_lead_s": times.lead_s}
        busy_s = sum([get(activity, 0.0) for activity in _WORK])
        idle_s = get("data_wait", 0.0) + get("other", 0.0) + get("unseen", 0.0)
        if event.compute_s is None or math.isnan(busy_s):
            self._publish(event)
            return
        figures["gpu_busy_s"] = busy_s
        if "backward" in times.seconds:
            figures["gpu_backward_s"] = get("backward")
            figures["gpu_paced_s"] = get("paced", 0.0)
            if event.forward_s is not None:
                figures["gpu_forward_s"] = get("forward")
            if event.optimizer_s is not None and "optimizer" in times.seconds:
                figures["gpu_optimizer_s"] = get("optimizer")
                figures["gpu_optimizer_lead_s"] = times.optimizer_lead_s
        if not math.isnan(idle_s):
            figures["gpu_idle_s"] = idle_s
            if event.data_wait_s is not None:
                figures["gpu_wait_s"] = wait_s = get("data_wait", 0.0)
                figures["gpu_starved_s"] = starved_s = get("starved", 0.0)
                if event.stage == "train":
                    sums = self._progress.gpu_times or (0.0, 0.0, 0.0)
                    total_s = busy_s + idle_s
                    self._progress.gpu_times = (
                        sums[0] + total_s,
                        sums[1] + wait_s,
                        sums[2] + starved_s,
                    )
        # To 1 µs, which is about what a CUDA event resolves.
        rounded = {name: round(s, 6) for name, s in figures.items() if s is not None}
        self._publish(replace(event, **rounded))


def _elapsed_s(earlier: Any, later: Any) -> float:
    if earlier is None or later is None:
        return math.nan
    try:
        return max(0.0, float(earlier.elapsed_time(later))) / 1000
    except RuntimeError:  # on another stream, the earlier marker may not have been passed yet
        return math.nan
