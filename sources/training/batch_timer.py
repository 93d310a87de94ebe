"""Turns the beginnings and ends of loops, batches and phases into one `step` event a batch."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from msgspec.structs import replace

from trainvitals.pipeline.events import Stage, StepEvent
from trainvitals.sources.training.batch_shape import is_index
from trainvitals.sources.training.gpu_clock import GpuClock
from trainvitals.sources.training.host_clock import HostClock, Times, move, no_times

_TICKS = 1e7  # in a second
_FIELDS = {
    name.removesuffix("_s"): name for name in StepEvent.__struct_fields__ if name[-2:] == "_s"
}
_SURELY_LOADED_S = 1e-4  # stepping through a range or a list takes far less


@dataclass(slots=True)
class OpenBatch:
    """A batch that has begun and is not yet published."""

    event: StepEvent  # without its times
    times: Times
    depth: int  # the host clock's, outside this batch
    outer: "OpenBatch | None"  # the batch that this one interrupts
    phases_mixed: bool = False
    probes: list[Any] = field(default_factory=list)
    stretches: list[Any] = field(default_factory=list)  # of work on the GPU


@dataclass(slots=True)
class OpenLoop:
    """One pass over a stage's data."""

    stage: Stage
    depth: int
    outer: OpenBatch | None
    batches: int = 0


class BatchTimer:
    """The state machine behind the Recorder, which guards it."""

    def __init__(self, publish: Callable[[StepEvent], None]) -> None:
        self.batch: OpenBatch | None = None
        self.loops: list[OpenLoop] = []
        self.gpu: GpuClock | None = None
        self._publish = publish
        self._clock = HostClock(perf_counter())
        self._waits: defaultdict[str, Times] = defaultdict(no_times)  # no stage pays for another's
        self._held: tuple[StepEvent, OpenBatch] | None = None

    def activity(self) -> tuple[str | None, str]:
        """The stage and the innermost activity. Any thread may ask."""
        clock, batch, loops = self._clock, self.batch, self.loops[-1:]
        times, activity = clock.times, clock.activity
        waiting = (stage for stage, own in list(self._waits.items()) if own is times and stage)
        current = batch.event.stage if batch else loops[0].stage if loops else None
        return next(waiting, current), activity

    def begin(self, activity: str, stage: str | None) -> None:
        clock, batch = self._clock, self.batch
        times = clock.between if batch is None else batch.times
        if activity == "data_wait":
            if batch is None or stage not in (None, batch.event.stage):
                times = self._waits[stage or (self.loops[-1].stage if self.loops else "")]
        elif activity == "transfer" and self.gpu is not None:
            self.gpu.start()  # augmentation on the GPU, in the transfer hooks, is not idling
        clock.enter(activity, times, perf_counter())

    def end(self, activity: str) -> None:
        clock = self._clock
        depth = clock.depth - 1 if clock.activity == activity else clock.depth_before(activity)
        # A batch or a loop that began inside the activity has interrupted it for good.
        inner = self.batch or (self.loops[-1] if self.loops else None)
        if depth is not None and depth > (-1 if inner is None else inner.depth):
            clock.leave(depth, perf_counter())

    def switch(self, phase: str) -> str | None:
        """Returns the phase that ends, or None if no batch is the innermost activity."""
        clock, batch = self._clock, self.batch
        if batch is None or clock.depth != batch.depth + 1:
            return None
        ended = clock.switch(phase, perf_counter())
        # As with LBFGS: the optimizer ran a forward pass that nobody announced.
        if ended == "optimizer" and phase == "backward":
            batch.phases_mixed = True
        return ended

    def begin_loop(self, stage: Stage) -> None:
        clock = self._clock
        self.loops.append(OpenLoop(stage, clock.depth, self._suspend()))
        clock.enter("other", clock.between, perf_counter())

    def end_loop(self) -> None:
        """Its closing work belongs to its last batch, and not to the next training batch."""
        clock, loop = self._clock, self.loops.pop()
        clock.leave(loop.depth, perf_counter())
        if self._held is not None:
            event, batch = self._held
            other_s = (event.other_s or 0.0) + clock.between.pop("other", 0.0)
            self._held = replace(event, time=time.time(), other_s=round(other_s, 7)), batch
            self.release()
        self._resume(loop.outer)

    def begin_batch(self, event: StepEvent, phase: str, data: Any) -> OpenBatch:
        if self._held is not None:
            self.release()
        clock, waits = self._clock, self._waits
        times = no_times()
        batch = self.batch = OpenBatch(event, times, clock.depth, self.batch and self._suspend())
        if self.gpu is not None:
            self.gpu.start()
        clock.enter(phase, times, perf_counter())
        for pending in (clock.between, waits[event.stage], waits[""]):
            if pending:
                move(pending, times)
        if times.get("data_wait", 1.0) < _SURELY_LOADED_S and is_index(data):
            times["other"] += times.pop("data_wait")  # the loop loads its data itself, unseen
        return batch

    def end_batch(self, batch: OpenBatch, gpu_util_pct: float | None) -> StepEvent:
        self._leave(batch)
        # To 0.1 µs: further digits are noise, and a quarter of the files. `round` is far slower.
        ticks = {activity: int(s * _TICKS + 0.5) for activity, s in batch.times.items()}
        get = ticks.get
        compute = get("compute", 0) + get("forward", 0) + get("backward", 0) + get("optimizer", 0)
        ticks["other"] = get("other", 0) + get("callback", 0) + get("checkpoint", 0)
        if compute:
            ticks["compute"] = compute
        if batch.phases_mixed or "backward" not in ticks:
            ticks.pop("forward", None)
        if batch.phases_mixed:
            del ticks["optimizer"]
        figures = {
            _FIELDS[name]: count / _TICKS for name, count in ticks.items() if name in _FIELDS
        }
        event = replace(batch.event, time=time.time(), gpu_util_end_pct=gpu_util_pct, **figures)
        self._held = event, batch
        if event.stage == "train" or not self.loops or self.loops[-1].stage != event.stage:
            self.release()
        if batch.outer is not None:
            self._resume(batch.outer)
        return event

    def drop_batch(self, batch: OpenBatch) -> None:
        """Forgets a batch that was skipped or cut short. The next one gets its time."""
        self._leave(batch)
        if "data_wait" in batch.times:
            self._waits[batch.event.stage]["data_wait"] += batch.times.pop("data_wait")
        self._clock.between["other"] += sum(batch.times.values())
        self._resume(batch.outer)

    def release(self) -> None:
        """Publishes the batch that was held back for its loop's closing work."""
        held, self._held = self._held, None
        if held is not None:
            event, batch = held
            if self.gpu is not None and batch.stretches:
                self.gpu.finish(event, batch.stretches)
            else:
                self._publish(event)

    def _leave(self, batch: OpenBatch) -> None:
        self._clock.leave(batch.depth, perf_counter())
        self._suspend()

    def _suspend(self) -> OpenBatch | None:
        batch, self.batch = self.batch, None
        if batch is not None and self.gpu is not None:
            batch.stretches.append(self.gpu.pause())
        return batch

    def _resume(self, batch: OpenBatch | None) -> None:
        self.batch = batch
        if batch is not None and self.gpu is not None:
            self.gpu.start()
