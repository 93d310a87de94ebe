"""Charges every moment of a run to one activity of one batch, and makes `step` events of them.

All of it runs several times a step, with cold caches, so it is written for few calls.
"""

import time
from collections.abc import Callable
from time import perf_counter
from typing import Any

from msgspec.structs import replace

from trainvitals.pipeline.events import Stage, StepEvent
from trainvitals.sources.training.batch_shape import is_index
from trainvitals.sources.training.gpu_timer import GpuTimer, GpuTimes

Times = list[float]  # seconds, in the order of _NAMES; 0 for what was never entered

_NAMES = (
    *("data_wait", "transfer", "checkpoint", "callback", "other"),
    *("compute", "forward", "backward", "optimizer"),
)
_WAIT, _TRANSFER, _CHECKPOINT, _CALLBACK, _OTHER, _COMPUTE, _, _BACKWARD, _OPTIMIZER = range(9)
_SURELY_LOADED_S = 1e-4  # stepping through a range or a list takes far less


class _Slots(dict[str, int]):
    """Places in `Times`, by name."""

    def __missing__(self, name: str) -> int:
        raise ValueError(f"expected one of {', '.join(self)}, not {name!r}")


_ACTIVITIES = _Slots((name, _NAMES.index(name)) for name in _NAMES[:_COMPUTE])
_PHASES = _Slots((name, _NAMES.index(name)) for name in _NAMES[_OTHER:])


class OpenBatch:
    """A batch that has begun and is not yet published."""

    __slots__ = ("depth", "event", "gpu_times", "outer", "phases_mixed", "probes", "times")

    event: StepEvent  # without its times
    times: Times
    depth: int  # of the stack of activities, outside this batch
    outer: "OpenBatch | None"  # the batch that this one interrupts
    phases_mixed: bool
    probes: list[Any]
    gpu_times: GpuTimes | None


class OpenLoop:
    """One pass over a stage's data."""

    __slots__ = ("batches", "depth", "outer", "stage")

    def __init__(self, stage: Stage, depth: int, outer: OpenBatch | None) -> None:
        self.stage = stage
        self.depth = depth
        self.outer = outer
        self.batches = 0


class HostClock:
    """A stack of activities, batches and loops. Only the innermost gets the time."""

    def __init__(self, publish: Callable[[StepEvent], None]) -> None:
        self.batch: OpenBatch | None = None
        self.loops: list[OpenLoop] = []
        self.gpu: GpuTimer | None = None
        self._publish = publish
        self._between = self._times = [0.0] * 9  # the next batch takes this over
        self._waits: dict[str, Times] = {}  # by stage, so that none pays for another's loader
        self._wait_stage: str | None = None
        self._slot = _OTHER
        self._since = perf_counter()
        self._stack: list[tuple[Times, int]] = []
        self._held: tuple[StepEvent, OpenBatch] | None = None

    def activity(self) -> tuple[str | None, str]:
        """The stage and the innermost activity. Any thread may ask."""
        batch, loops, times, slot = self.batch, self.loops[-1:], self._times, self._slot
        waiting = (stage for stage, own in list(self._waits.items()) if own is times and stage)
        current = batch.event.stage if batch else loops[0].stage if loops else None
        return next(waiting, current), _NAMES[slot]

    def begin(self, activity: str, stage: str | None) -> None:
        slot, batch = _ACTIVITIES[activity], self.batch
        times = self._between if batch is None else batch.times
        if slot == _WAIT:
            if batch is None or stage not in (None, batch.event.stage):
                stage = stage or (self.loops[-1].stage if self.loops else "")
                times = self._waits.get(stage) or self._waits.setdefault(stage, [0.0] * 9)
            self._wait_stage = stage
        self._enter(times, slot)

    def end(self, activity: str) -> None:
        slot, stack = _ACTIVITIES[activity], self._stack
        depth = len(stack) - 1
        if self._slot != slot:
            depth = max((at - 1 for at, outer in enumerate(stack) if outer[1] == slot), default=-1)
        # A batch or a loop that began inside the activity has interrupted it for good.
        inner = self.batch or (self.loops[-1] if self.loops else None)
        if depth > (-1 if inner is None else inner.depth):
            self._leave(depth)
            if self.gpu is not None:
                self._tell_gpu(self.gpu)

    def switch(self, phase: str) -> str | None:
        """Returns the phase that ends, or None if no batch is the innermost activity."""
        slot, ended, batch = _PHASES[phase], self._slot, self.batch
        if batch is None or len(self._stack) != batch.depth + 1:
            return None
        now = perf_counter()
        self._times[ended] += now - self._since
        self._slot, self._since = slot, now
        # As with LBFGS: the optimizer ran a forward pass that nobody announced.
        if ended == _OPTIMIZER and slot == _BACKWARD:
            batch.phases_mixed = True
        if self.gpu is not None:
            self._tell_gpu(self.gpu)
        return _NAMES[ended]

    def begin_loop(self, stage: Stage) -> None:
        self.loops.append(OpenLoop(stage, len(self._stack), self.batch))
        self.batch = None
        self._enter(self._between, _OTHER)

    def end_loop(self) -> None:
        """Its closing work belongs to its last batch, and not to the next training batch."""
        loop = self.loops.pop()
        self._leave(loop.depth)
        self.batch = loop.outer
        if self.gpu is not None:
            self._tell_gpu(self.gpu)
        if self._held is not None:
            event, batch = self._held
            if self.gpu is not None and batch.gpu_times is not None:
                self.gpu.end_loop(event.stage, batch.gpu_times)
            between = self._between
            other_s = (event.other_s or 0.0) + between[_OTHER] + between[_CALLBACK]
            between[_OTHER] = between[_CALLBACK] = 0.0
            self._held = replace(event, time=time.time(), other_s=round(other_s, 7)), batch
            self.release()

    def begin_batch(self, event: StepEvent, phase: str, data: Any, probes: list[Any]) -> None:
        slot, between, waits = _PHASES[phase], self._between, self._waits
        if self._held is not None:
            self.release()
        batch = OpenBatch()
        batch.outer = self.batch
        batch.event, batch.depth, batch.probes = event, len(self._stack), probes
        batch.phases_mixed, batch.gpu_times = False, None
        self.batch = batch
        times = batch.times = [0.0] * 9
        self._enter(times, slot)
        times[:], between[:] = between, [0.0] * 9
        wait_s = waits.pop("")[_WAIT] if "" in waits else 0.0
        if (waited := waits.get(event.stage)) is not None:
            wait_s, waited[_WAIT] = wait_s + waited[_WAIT], 0.0
        # Given an index, a loop loads its data itself, where that is not seen.
        times[_OTHER if wait_s < _SURELY_LOADED_S and is_index(data) else _WAIT] += wait_s

    def end_batch(self, batch: OpenBatch, gpu_util_pct: float | None) -> StepEvent:
        self._leave(batch.depth)
        self.batch = batch.outer
        if self.gpu is not None:
            self._tell_gpu(self.gpu)
            batch.gpu_times = self.gpu.end_batch(batch.event.stage)
        wait, transfer, checkpoint, callback, other, rest, forward, backward, optimizer = (
            batch.times
        )
        compute = rest + forward + backward + optimizer
        if batch.phases_mixed:
            forward = optimizer = 0.0
        # To 0.1 µs: further digits are noise, and a quarter of the files. `round` is far slower.
        event = replace(
            batch.event,
            time=time.time(),
            data_wait_s=wait // 1e-7 / 1e7 if wait else None,
            transfer_s=transfer // 1e-7 / 1e7 if transfer else None,
            compute_s=compute // 1e-7 / 1e7 if compute else None,
            other_s=(other + callback + checkpoint) // 1e-7 / 1e7,
            forward_s=forward // 1e-7 / 1e7 if forward and backward else None,
            backward_s=backward // 1e-7 / 1e7 if backward else None,
            optimizer_s=optimizer // 1e-7 / 1e7 if optimizer else None,
            checkpoint_s=checkpoint // 1e-7 / 1e7 if checkpoint else None,
            gpu_util_end_pct=gpu_util_pct,
        )
        self._held = event, batch
        if event.stage == "train" or not self.loops or self.loops[-1].stage != event.stage:
            self.release()
        return event

    def has_computed(self, batch: OpenBatch) -> bool:
        return any(batch.times[_COMPUTE:]) or (
            self._times is batch.times and self._slot >= _COMPUTE
        )

    def drop_batch(self, batch: OpenBatch) -> None:
        """Forgets a batch that was skipped or cut short. The next one gets its time."""
        self._leave(batch.depth)
        self.batch = batch.outer
        if self.gpu is not None:
            self._tell_gpu(self.gpu)
        self._waits.setdefault(batch.event.stage, [0.0] * 9)[_WAIT] += batch.times[_WAIT]
        self._between[_OTHER] += sum(batch.times[_WAIT + 1 :])

    def release(self) -> None:
        """Publishes the batch that was held back for its loop's closing work."""
        held, self._held = self._held, None
        if held is not None:
            event, batch = held
            if self.gpu is not None and batch.gpu_times is not None:
                self.gpu.publish(event, batch.gpu_times)
            else:
                self._publish(event)

    def _enter(self, times: Times, slot: int) -> None:
        now = perf_counter()
        self._times[self._slot] += now - self._since
        self._stack.append((self._times, self._slot))
        self._times, self._slot, self._since = times, slot, now
        if self.gpu is not None:
            self._tell_gpu(self.gpu)

    def _leave(self, depth: int) -> None:
        """Goes back to the activity that was innermost at `depth`."""
        now = perf_counter()
        self._times[self._slot] += now - self._since
        (self._times, self._slot), self._since = self._stack[depth], now
        del self._stack[depth:]

    def _tell_gpu(self, gpu: GpuTimer) -> None:
        stage = self.batch.event.stage if self.batch else self.loops[-1].stage if self.loops else ""
        gpu.follow(_NAMES[self._slot], (self._slot == _WAIT and self._wait_stage) or stage)
