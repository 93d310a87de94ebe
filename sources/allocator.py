"""PyTorch's CUDA allocator: polled, and read inside the few batches that say something new."""

import math
import sys
from typing import Any, get_args

from msgspec.structs import replace

from trainvitals.pipeline.events import AllocatorEvent, Phase, Stage, StepEvent
from trainvitals.pipeline.plugins import Probe, Run
from trainvitals.sources.gpu.cuda_state import started_cuda

_FIRST_BATCHES = 2  # of each stage, and again once the optimizer has its state
_LONGEST_ACCUMULATION = 128  # batches read while waiting for the first optimizer step
_GROWTH = 1.01  # data sorted by length would otherwise have every batch read


class CudaAllocator:
    """Read-only access that neither imports torch nor initialises CUDA."""

    def ready(self) -> bool:
        return started_cuda() is not None

    def devices(self) -> range:
        return range(started_cuda().device_count())

    def current_device(self) -> int:
        return int(started_cuda().current_device())

    def statistics(self, device: int) -> dict[str, Any]:
        return dict(started_cuda().memory_stats_as_nested_dict(device))

    def limit(self, device: int) -> int:
        cuda = started_cuda()
        total = cuda.get_device_properties(device).total_memory
        # Some versions of torch make `device` the current one to answer, and leave it so.
        with cuda.device(device):
            return int(total * cuda.get_per_process_memory_fraction(device))

    def blocks(self, device: int) -> set[tuple[int, int]]:
        """The address and size of each live allocation."""
        cuda = started_cuda()
        if cuda.get_allocator_backend() != "native":
            return set()
        return {
            (block["address"], block["size"])
            for segment in cuda.memory_snapshot()
            if segment["device"] == device
            for block in segment["blocks"]
            if block["state"] == "active_allocated"
        }


def _cudnn_tries_algorithms() -> bool:
    return bool(getattr(sys.modules.get("torch.backends.cudnn"), "benchmark", False))


class _Schedule:
    """The batches of one stage to read: its first, then each larger or longer than any before."""

    __slots__ = ("elements", "first", "length", "samples")

    def __init__(self) -> None:
        self.first = _FIRST_BATCHES
        self.samples = self.elements = self.length = 0.0


class AllocatorSource(Probe):
    """Memory that PyTorch has allocated and reserved on the GPU. It never resets a peak."""

    interval = 5.0
    uses_event_loop = False

    def __init__(self) -> None:
        self._allocator = CudaAllocator()  # tests and benchmarks put their own here
        self._run: Run | None = None
        self._schedules = {stage: _Schedule() for stage in get_args(Stage)}
        self._training_batches = 0
        self._stepped = False
        self._blocks_at_start: set[tuple[int, int]] | None = None

    def open(self, run: Run) -> None:
        self._run = run

    def poll(self) -> list[AllocatorEvent]:
        if self._run is None or not self._allocator.ready():
            return []
        known = self._run.device
        events = map(self._read, self._allocator.devices() if known is None else [known])
        return [event for event in events if event is not None]

    def wants(self, batch: StepEvent) -> bool:
        if self._run is None:
            return False
        seen = self._schedules[batch.stage]
        samples = batch.samples or 1
        elements = batch.elements or samples
        if (
            not seen.first
            and samples <= seen.samples
            and elements <= seen.elements
            and elements <= seen.length * samples
        ) or not self._allocator.ready():
            return False
        seen.samples = max(seen.samples, math.floor(samples * _GROWTH))
        seen.elements = max(seen.elements, elements * _GROWTH)
        seen.length = max(seen.length, elements / samples * _GROWTH)
        if batch.stage == "train":
            self._training_batches += 1
            if not self._stepped and self._training_batches < _LONGEST_ACCUMULATION:
                return True
        seen.first = max(0, seen.first - 1)
        return True

    def read(self, batch: StepEvent, phase: Phase) -> AllocatorEvent | None:
        if self._run is None or not self._allocator.ready():
            return None
        self._stepped |= phase == "optimizer"
        device = self._allocator.current_device() if self._run.device is None else self._run.device
        if (event := self._read(device)) is None:
            return None  # asking more of an unused device could make a context on it
        return replace(
            event,
            phase=phase,
            stage=batch.stage,
            samples=batch.samples,
            elements=batch.elements,
            limit_bytes=self._allocator.limit(device) if phase == "start" else None,
            cudnn_benchmark=(phase == "start" and _cudnn_tries_algorithms()) or None,
            largest_new_bytes=self._largest_new(device, phase) if batch.stage == "train" else None,
        )

    def _largest_new(self, device: int, phase: Phase) -> int | None:
        """Listing the allocations takes milliseconds, so only the first batch pays for it."""
        if phase == "start":
            first = self._training_batches == 1
            self._blocks_at_start = self._allocator.blocks(device) if first else None
        elif phase != "forward":
            self._blocks_at_start = None
        elif self._blocks_at_start is not None:
            new = self._allocator.blocks(device) - self._blocks_at_start
            return max((size for _, size in new), default=None)
        return None

    def _read(self, device: int) -> AllocatorEvent | None:
        statistics = self._allocator.statistics(device)
        allocated = statistics.get("allocated_bytes", {}).get("all", {})
        reserved = statistics.get("reserved_bytes", {}).get("all", {})
        if not (allocated.get("peak") or allocated.get("allocated") or reserved.get("peak")):
            return None  # this process has never used the device
        return AllocatorEvent(
            index=device,
            allocated_bytes=allocated.get("current"),
            reserved_bytes=reserved.get("current"),
            peak_allocated_bytes=allocated.get("peak"),
            peak_reserved_bytes=reserved.get("peak"),
            cumulative_bytes=allocated.get("allocated") or None,  # cudaMallocAsync has none
            released_bytes=reserved.get("freed") or None,
            retries=statistics.get("num_alloc_retries"),
            out_of_memory_errors=statistics.get("num_ooms"),
        )
