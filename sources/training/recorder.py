"""Batch timing: one `step` event a batch, for Lightning and plain loops alike."""

import time
from collections.abc import Callable
from time import perf_counter
from typing import Any

from msgspec.structs import replace

from trainvitals.pipeline.events import Event, LoaderEvent, Phase, Stage, StepEvent
from trainvitals.pipeline.plugins import HookSource, Run
from trainvitals.sources.allocator import AllocatorSource
from trainvitals.sources.training.batch_shape import batch_size
from trainvitals.sources.training.gpu_clock import GpuClock
from trainvitals.sources.training.host_clock import BatchTimes, StepClock


class BatchSource(HookSource):
    """`gpu_timing` puts two CUDA events on the stream for each batch."""

    def __init__(self, gpu_timing: bool = True) -> None:
        self.gpu_timing = gpu_timing


class Batch:
    """A batch that has begun and is not yet published."""

    __slots__ = ("elements", "place", "probed", "samples", "stage", "stretches", "times", "util")

    stage: Stage
    place: tuple[int, int | None, int | None, int | None]  # step, epoch, batch, dataloader
    times: BatchTimes
    samples: int | None
    elements: int | None
    util: float | None
    probed: bool
    stretches: list[tuple[Any, Any, Any]]


class BatchTimer:
    """Runs on the training thread. Its callers guard it, so it may raise."""

    def __init__(
        self,
        run: Run,
        publish_step: Callable[[StepEvent], None],
        publish: Callable[[Event], None],
        source: BatchSource | None,
        allocator: AllocatorSource | None,
    ) -> None:
        self.clock = StepClock(perf_counter())
        self.batch: Batch | None = None
        self.gpu: GpuClock | None = None
        self._run = run
        self._shared = run._shared
        self._publish_step = publish_step if source else lambda event: None
        self._publish = publish
        self._source = source
        self._allocator = allocator
        self._held: tuple[StepEvent, Batch] | None = None
        self._loaders: dict[tuple[Stage, int | None], LoaderEvent] = {}

    def use_device(self, device: int) -> None:
        if self._shared.device is None:
            self._shared.device = device
            if self._source is not None and self._source.gpu_timing:
                self.gpu = GpuClock(device, self._publish_step)

    def describe_loader(self, stage: Stage, index: int | None, loader: Any) -> None:
        loader = getattr(loader, "_dataloader", loader)  # Fabric's wrapper
        sampler = getattr(loader, "batch_sampler", None)
        try:
            batches = len(loader) if hasattr(loader, "num_workers") else None
        except Exception:
            batches = None
        event = LoaderEvent(
            time=0.0,
            stage=stage,
            dataloader=index,
            batch_size=_setting(loader, "batch_size", int) or _setting(sampler, "batch_size", int),
            batches=batches,
            workers=_setting(loader, "num_workers", int),
            persistent_workers=_setting(loader, "persistent_workers", bool),
            pin_memory=_setting(loader, "pin_memory", bool),
            prefetch_factor=_setting(loader, "prefetch_factor", int),
        )
        if (
            self._source
            and event.workers is not None
            and self._loaders.get((stage, index)) != event
        ):
            self._loaders[stage, index] = event
            self._publish(replace(event, time=time.time()))

    def begin(
        self, stage: Stage, data: Any, place: tuple[int, int | None, int | None, int | None]
    ) -> Batch:
        if self._held is not None:
            self.release()
        batch = self.batch = Batch()
        batch.stage, batch.place, batch.stretches = stage, place, []
        batch.samples, batch.elements = size = batch_size(data)
        batch.util = self._utilisation() if self._shared.gpus else None
        self._shared.step = place[0]
        batch.probed = self._allocator is not None and self._allocator.wants(stage, *size)
        if batch.probed:
            self._probe("start", batch)
        if self.gpu is not None:
            self._on_gpu(self.gpu.start)
        batch.times = self.clock.begin(stage, perf_counter())
        return batch

    def switch(self, done: Phase | None, starting: Phase | None) -> None:
        """A boundary between forward, backward and the optimizer."""
        self.clock.switch(starting, perf_counter())
        if done and self.batch is not None and self.batch.probed:
            self._probe(done, self.batch)

    def suspend(self) -> Batch | None:
        """A nested loop starts; its time is not this batch's."""
        batch, self.batch = self.batch, None
        self.clock.pause(perf_counter())
        if batch is not None and self.gpu is not None:
            stretch = self._on_gpu(self.gpu.pause)
            batch.stretches += [stretch] if stretch else []
        return batch

    def resume(self, batch: Batch) -> None:
        self.batch = batch
        if self.gpu is not None:
            self._on_gpu(self.gpu.start)
        self.clock.resume(batch.times, perf_counter())

    def end(self, *, hold: bool = False) -> StepEvent | None:
        """With `hold`, the event waits for `release`, which can add the loop's closing work."""
        batch = self.suspend()
        if batch is None:
            return None
        times = batch.times
        phases = times.phases
        split = "backward" in phases
        if batch.probed:
            if times.phase == "optimizer":
                self._probe("optimizer", batch)
            self._probe("end", batch)
        step, epoch, index, dataloader = batch.place
        event = self._shared.last_batch = StepEvent(
            rank=self._run.rank,
            attempt=self._run.attempt,
            stage=batch.stage,
            step=step,
            epoch=epoch,
            batch=index,
            dataloader=dataloader,
            samples=batch.samples,
            elements=batch.elements,
            data_wait_s=_rounded(times.wait),
            transfer_s=_rounded(times.transfer),
            compute_s=_rounded(times.compute),
            other_s=_rounded(times.other),
            forward_s=_rounded(phases.get("forward")) if split else None,
            backward_s=_rounded(phases["backward"]) if split else None,
            optimizer_s=_rounded(phases.get("optimizer")),
            checkpoint_s=_rounded(times.checkpoint),
            gpu_util_start_pct=batch.util,
            gpu_util_end_pct=self._utilisation() if self._shared.gpus else None,
        )
        if hold:
            self._held = event, batch
        else:
            self._finish(event, batch)
        return event

    def release(self, *, loop_ended: bool = False) -> None:
        held, self._held = self._held, None
        if held is not None:
            event, batch = held
            if loop_ended:
                other_s = batch.times.other + self.clock.overhead(perf_counter())
                event = replace(event, time=time.time(), other_s=_rounded(other_s))
            self._finish(event, batch)

    def flush(self) -> None:
        self.release()
        if self.gpu is not None:
            self.gpu.queue.drain()

    def close(self) -> None:
        self.release()
        if self.gpu is not None:
            self.gpu.queue.close()

    def _finish(self, event: StepEvent, batch: Batch) -> None:
        if self.gpu is not None and batch.stretches:
            self.gpu.finish(event, batch.stretches)
        else:
            self._publish_step(event)

    def _on_gpu(self, call: Callable[[], Any]) -> Any:
        """A failing GPU costs its own figures, and not the batch's others."""
        try:
            return call()
        except Exception as error:
            self._shared.faults.survived("GPU timing", error)
            return None

    def _utilisation(self) -> float | None:
        gpu = self._shared.own_gpu()
        return None if gpu is None else gpu.util_pct

    def _probe(self, phase: Phase, batch: Batch) -> None:
        assert self._allocator is not None
        probe = self._allocator.probe
        if event := self._on_gpu(lambda: probe(phase, batch.stage, batch.samples, batch.elements)):
            self._publish(event)


def _rounded(seconds: float | None) -> float | None:
    """To 0.1 µs: further digits are noise, and a quarter of the files. `round` is far slower."""
    return None if seconds is None else int(seconds * 1e7 + 0.5) / 1e7


def _setting(loader: Any, name: str, expected: type) -> Any:
    value = getattr(loader, name, None)
    return value if type(value) is expected else None
