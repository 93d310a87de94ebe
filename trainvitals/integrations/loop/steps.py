"""Times a plain PyTorch or Fabric loop, by wrapping its loader."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any, TypeVar

from trainvitals.integrations.loop.phase_hooks import PhaseHooks
from trainvitals.pipeline.events import Stage
from trainvitals.pipeline.plugins import Shared
from trainvitals.sources.gpu.cuda_state import started_cuda
from trainvitals.sources.model.watch import ModelWatch
from trainvitals.sources.training.recorder import Batch, BatchTimer

T = TypeVar("T")

_BATCHES_TO_FIND_DEVICE = 3  # a script may first touch the GPU inside its loop


class PlainLoop:
    def __init__(self, timer: BatchTimer, shared: Shared, after_batch: Callable[[], None]) -> None:
        self._timer = timer
        self._shared = shared
        self._after_batch = after_batch
        self._watched: list[PhaseHooks] = []
        self._passes: Counter[Stage] = Counter()
        self._epoch: int | None = None
        self._next_step = 0
        self._closed = False

    def watch(self, model: Any, optimizers: Sequence[Any], size: ModelWatch) -> None:
        self._watched.append(PhaseHooks(model, optimizers, self._timer, size, self._shared.faults))
        self._find_device()

    def close(self, *, failed: bool) -> None:
        """A batch that an exception cut short was not a batch."""
        self._closed = True
        if not failed:
            self._timer.end()
        for hooks in self._watched:
            hooks.remove()

    def batches(
        self, loader: Iterable[T], stage: Stage | None, first_step: int | None
    ) -> Iterator[T]:
        """Only the loader's own exceptions get out."""
        outer = self._guarded(self._suspend)
        stage = stage or ("val" if outer or _gradients_are_off() else "train")
        self._guarded(self._enter, loader, stage, first_step)
        clock = self._timer.clock
        batch: Batch | None = None
        try:
            index, began = 0, perf_counter()
            for data in loader:
                clock.waited(stage, perf_counter() - began)
                batch = self._guarded(self._begin, stage, index, data)
                handover = [data]
                del data  # or this frame would keep the batch in memory while the next one loads
                yield handover.pop()
                self._guarded(self._end, batch)
                batch, index, began = None, index + 1, perf_counter()
            clock.waited(stage, perf_counter() - began)
        finally:
            self._guarded(self._leave, batch, outer)

    def _guarded(self, work: Callable[..., T], *arguments: Any) -> T | None:
        try:
            return None if self._closed else work(*arguments)
        except Exception as error:
            self._shared.faults.survived("source batch", error)
            return None

    def _suspend(self) -> Batch | None:
        for hooks in self._watched:
            hooks.disarm()
        return self._timer.suspend()

    def _enter(self, loader: Any, stage: Stage, first_step: int | None) -> None:
        if stage == "train":
            self._epoch = self._passes[stage]
        self._passes[stage] += 1
        if first_step is not None:
            self._next_step = first_step
        self._timer.describe_loader(stage, None, loader)

    def _begin(self, stage: Stage, index: int, data: Any) -> Batch:
        if index < _BATCHES_TO_FIND_DEVICE:
            self._find_device()
        if self._timer.batch is not None:  # another loop's, as under zip(), or after a break
            self._end(self._timer.batch)
        step = self._next_step if stage == "train" else self._shared.step or self._next_step
        if stage == "train":
            self._next_step += 1
            for hooks in self._watched:
                hooks.arm()
        return self._timer.begin(stage, data, (step, self._epoch, index, None))

    def _end(self, batch: Batch | None) -> None:
        if batch is None or self._timer.batch is not batch:
            return
        self._timer.end()
        for hooks in self._watched:
            hooks.batch_ended(batch.stage)
        self._after_batch()

    def _leave(self, batch: Batch | None, outer: Batch | None) -> None:
        self._end(batch)
        if outer is not None and self._timer.batch is None:
            self._timer.resume(outer)
            for hooks in self._watched if outer.stage == "train" else ():
                hooks.arm()

    def _find_device(self) -> None:
        if self._shared.device is not None or (cuda := started_cuda()) is None:
            return
        devices = [hooks.device() for hooks in self._watched]
        on_gpu = [device.index for device in devices if device and device.type == "cuda"]
        if on_gpu or not devices:
            self._timer.use_device(on_gpu[0] if on_gpu else cuda.current_device())


def _gradients_are_off() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and not torch.is_grad_enabled()
