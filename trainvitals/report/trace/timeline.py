"""What is kept of a trace. Times are seconds on one clock, whose zero means nothing."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from trainvitals.report.results import Where

Interval = tuple[float, float]
WorkKind = Literal["kernel", "collective", "to_device", "to_host", "on_device"]


class HostCall(NamedTuple):
    """A call into the GPU's runtime or driver, such as `cudaLaunchKernel`."""

    start: float
    end: float
    name: str
    correlation: int | None
    thread: str


class GpuWork(NamedTuple):
    """A kernel, a copy or a fill, as the GPU ran it."""

    start: float
    end: float
    kind: WorkKind
    device: int
    stream: int | None
    correlation: int | None  # shared with the call that launched it
    pageable: bool = False  # a copy from or to host memory that is not pinned

    @property
    def is_kernel(self) -> bool:
        return self.kind in ("kernel", "collective")


class UserFrame(NamedTuple):
    """A time in which the host was at a place in the user's code."""

    start: float
    end: float
    where: Where


@dataclass
class Timeline:
    """One process's trace. Each list is in order of start."""

    steps: list[Interval] = field(default_factory=list)  # `ProfilerStep`, on the host
    fetches: list[Interval] = field(default_factory=list)  # the training thread in its loader
    calls: list[HostCall] = field(default_factory=list)
    work: list[GpuWork] = field(default_factory=list)
    launches: dict[int, HostCall] = field(default_factory=dict)  # by correlation id
    operators: list[Interval] = field(default_factory=list)  # merged, over all threads
    optimizer_steps: list[Interval] = field(default_factory=list)
    host_collectives: list[Interval] = field(default_factory=list)  # gloo's and MPI's
    compilations: list[Interval] = field(default_factory=list)
    hooks: dict[str, list[Interval]] = field(default_factory=dict)  # Lightning's callbacks, by name
    frames: list[UserFrame] = field(default_factory=list)  # only with `with_stack=True`
    last_step: int | None = None
    loader_has_workers: bool | None = None
    gpu_names: dict[int, str] = field(default_factory=dict)
    gpu_bytes: dict[int, int] = field(default_factory=dict)
    machine_has_gpu: bool = False
    host: str | None = None
    rank: int | None = None
    world_size: int | None = None
    unreadable_events: int = 0

    def launch_of(self, work: GpuWork) -> HostCall | None:
        return None if work.correlation is None else self.launches.get(work.correlation)

    @property
    def window(self) -> Interval:
        """From the first step's start to the last one's end or, with no steps, all activity."""
        spans = self.steps or [
            (min(span[0] for span in each), max(span[1] for span in each))
            for each in (self.operators, self.fetches, self.calls, self.work)
            if each
        ]
        return min((s[0] for s in spans), default=0.0), max((s[1] for s in spans), default=0.0)
