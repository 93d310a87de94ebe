"""Times batches on the GPU's own clock, since the host runs ahead of it."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from trainvitals.pipeline.events import StepEvent
from trainvitals.pipeline.faults import Faults
from trainvitals.sources.gpu.cuda_state import started_cuda
from trainvitals.sources.training.gpu_queue import GpuQueue, capturing_graph


def training_device(model_or_batch: Any) -> Any:
    """The device of a model or, failing that, CUDA's current one. None if CUDA has not started."""
    if (cuda := started_cuda()) is None:
        return None
    if hasattr(model_or_batch, "parameters"):
        return getattr(next(model_or_batch.parameters(), None), "device", None)
    return sys.modules["torch"].device("cuda", cuda.current_device())


class GpuClock:
    """A clock made of CUDA events between batches, read once the GPU has passed them.

    Each stretch between two markers is idle, or busy with one batch; a batch that a nested loop
    interrupts has several.
    """

    def __init__(self, device: int, publish: Callable[[StepEvent], None], faults: Faults) -> None:
        self.queue = GpuQueue()
        self._cuda = sys.modules["torch"].cuda
        self._device = device
        self._publish = publish
        self._faults = faults
        self._pool: list[Any] = []
        self._last_end: Any = None
        self._start: Any = None
        self._resolved_end: Any = None

    def start(self) -> None:
        """The batch is in hand. Calls after the first change nothing."""
        if self._start is None:
            self._start = self._mark()
            self.queue.poll()

    def pause(self) -> tuple[Any, Any, Any]:
        """Ends a stretch of work, and returns the markers before, at its start and at its end."""
        stretch = (self._last_end, self._start, self._mark())
        self._last_end, self._start = stretch[2], None
        return stretch

    def finish(self, event: StepEvent, stretches: list[tuple[Any, Any, Any]]) -> None:
        """Publishes `event` once its GPU times are known, or are known to be lost."""
        self.queue.add(stretches[-1][2], partial(self._resolve, event, stretches))

    def _mark(self) -> Any:
        try:
            if capturing_graph():
                return None
            marker = self._pool.pop() if self._pool else self._cuda.Event(enable_timing=True)
            marker.record(self._cuda.current_stream(self._device))
        except (
            Exception
        ) as error:  # a failing GPU costs its own figures, and not the batch's others
            self._faults.survived("GPU timing", error)
            return None
        return marker

    def _resolve(
        self, event: StepEvent, stretches: list[tuple[Any, Any, Any]], passed: bool
    ) -> None:
        if passed and all(end is not None for _, _, end in stretches):
            busy = _total([(start, end) for _, start, end in stretches])
            idle = _total([(before, start) for before, start, _ in stretches])
            event = replace(event, gpu_busy_s=busy, gpu_idle_s=idle)
            before, start, _ = stretches[0]
            # Other markers may still be needed: by the next batch, or by an interrupted one.
            if busy is not None and idle is not None and before is self._resolved_end:
                self._pool += (before, start)
            self._resolved_end = stretches[-1][2]
        self._publish(event)


def _total(pairs: list[tuple[Any, Any]]) -> float | None:
    if any(first is None or second is None for first, second in pairs):
        return None
    try:
        return sum(max(0.0, float(first.elapsed_time(second))) for first, second in pairs) / 1000
    except RuntimeError:  # on another stream, an earlier marker may not have been passed yet
        return None
