"""What a plugin subclasses, and what it is told about the run."""

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trainvitals.pipeline.events import Event, GpuEvent, StepEvent
from trainvitals.pipeline.faults import Faults


@dataclass
class Shared:
    """What one agent's built-in parts tell each other. Internal: plugins must not rely on it."""

    faults: Faults = field(default_factory=Faults)
    # Set before any plugin opens.
    launcher: bool = False  # this is `trainvitals run`, and the job is this process's descendants
    recovered: bool = False  # the folder's previous writer died without closing
    node_devices: tuple[int, ...] | None = None  # CUDA ordinals that a Trainer uses on this node
    # Kept current while the run goes on.
    device: int | None = None  # the CUDA ordinal that this rank trains on, once known
    step: int | None = None  # the x-axis of Lightning's loggers
    last_batch: StepEvent | None = None
    gpus: dict[int, GpuEvent] = field(default_factory=dict)  # the latest poll, by index
    gpu_reading_life_s: float = 5.0  # after which a poll no longer says how the GPU is doing

    def own_gpu(self) -> GpuEvent | None:
        """The latest poll of the GPU that this rank trains on or, failing that, of its first."""
        gpu = self.gpus.get(min(self.gpus, default=0) if self.device is None else self.device)
        return gpu if gpu and time.time() - gpu.time < self.gpu_reading_life_s else None


@dataclass(frozen=True, kw_only=True)
class Run:
    """Where and as whom this process records. `dir` is this rank's own folder, and exists."""

    dir: Path
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    attempt: int = 0
    _shared: Shared = field(default_factory=Shared, repr=False, compare=False)

    @property
    def _root(self) -> Path:
        """The run directory, which is the same for every rank and launcher."""
        return self.dir.parent if self.rank or self._shared.launcher else self.dir


class Plugin:
    """Options are the constructor's annotated keywords. Each plugin has a thread of its own.

    Any method may be `def` or `async def`. Leave I/O to `open`: `validate` calls the constructor.
    """

    def open(self, run: Run) -> Awaitable[None] | None:
        """Runs before any other method, and again after a pause if it raises."""
        return None

    def close(self) -> Awaitable[None] | None:
        """Runs last, if `open` succeeded."""
        return None


class Sink(Plugin, ABC):
    """Consumes events."""

    @abstractmethod
    def write(self, events: Sequence[Event]) -> Awaitable[None] | None:
        """Takes a batch, oldest first. If it raises, it gets the same batch again."""


class Source(Plugin, ABC):
    """Produces events when polled: at the start, every `interval` seconds, and at the end."""

    interval: float = 1.0

    @abstractmethod
    def poll(self) -> Iterable[Event] | Awaitable[Iterable[Event]]:
        """Returns new events. Their `rank`, `attempt` and an empty `step` are filled in."""


class HookSource(Source):
    """A built-in source that the training thread drives. It is never polled."""

    def poll(self) -> Iterable[Event]:
        return ()
