"""The typed events that travel on the bus. A field that was not measured is None."""

import re
import time as clock
from typing import Literal

import msgspec

Stage = Literal["train", "val", "test", "predict"]
Phase = Literal["start", "forward", "backward", "optimizer", "end"]
Scalar = bool | int | float | str

_PLUGIN_KIND = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*(\.[A-Za-z0-9_-]+)+")
_LONGEST_KIND = 100


class Event(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind"):
    """Base of every event. A plugin's own kind is a subclass with a dotted `tag`."""

    # Factories rather than plain defaults, so that `omit_defaults` never leaves these out.
    time: float = msgspec.field(default_factory=clock.time)
    rank: int = msgspec.field(default_factory=int)
    attempt: int = msgspec.field(default_factory=int)

    @property
    def kind(self) -> str:
        return kind_of(type(self))


class StepEvent(Event, tag="step", frozen=True, kw_only=True, gc=False):
    """One batch; `time` is its end.

    `data_wait_s`, `transfer_s`, `compute_s` and `other_s` add up to the time since the previous
    batch of any stage ended or, for the first, since the attempt began.
    """

    stage: Stage
    step: int
    epoch: int | None = None
    batch: int | None = None
    dataloader: int | None = None
    samples: int | None = None
    elements: int | None = None  # in the batch's first tensor: tells long batches from short ones
    data_wait_s: float | None = None
    transfer_s: float | None = None
    compute_s: float | None = None
    other_s: float | None = None
    forward_s: float | None = None  # these three are parts of compute_s
    backward_s: float | None = None
    optimizer_s: float | None = None
    checkpoint_s: float | None = None  # part of other_s
    gpu_busy_s: float | None = None  # on the GPU's clock: this batch's start to its end
    gpu_idle_s: float | None = None  # on the GPU's clock: the previous batch's end to this start
    gpu_util_start_pct: float | None = None
    gpu_util_end_pct: float | None = None


class LoaderEvent(Event, tag="loader", frozen=True, kw_only=True):
    """A data loader's settings, published when it is first used and when they change."""

    stage: Stage
    dataloader: int | None = None
    batch_size: int | None = None
    batches: int | None = None
    workers: int | None = None
    persistent_workers: bool | None = None
    pin_memory: bool | None = None
    prefetch_factor: int | None = None


class GpuEvent(Event, tag="gpu", frozen=True, kw_only=True):
    """One poll of one GPU."""

    step: int | None = None
    index: int
    uuid: str | None = None
    parent_uuid: str | None = None  # of a MIG instance: the GPU whose power and energy it shares
    name: str | None = None
    util_pct: float | None = None
    memory_util_pct: float | None = None
    memory_used_bytes: int | None = None
    memory_free_bytes: int | None = None
    memory_total_bytes: int | None = None
    job_memory_bytes: int | None = None
    other_memory_bytes: int | None = None  # held by processes proven not to be this job's
    other_processes: int | None = None
    temperature_c: float | None = None
    memory_temperature_c: float | None = None
    fan_pct: float | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    energy_j: float | None = None  # running total since this attempt's first poll
    energy_source: Literal["counter", "integrated"] | None = None
    sm_clock_mhz: int | None = None
    max_sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    # idle, application_clocks, power_cap, hardware_slowdown, sync_boost, software_thermal,
    # hardware_thermal, power_brake, display_clock
    throttle_reasons: tuple[str, ...] | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None


class HostEvent(Event, tag="host", frozen=True, kw_only=True):
    """One poll of this rank's process tree. Other ranks are left out, so ranks add up."""

    step: int | None = None
    cpus_allowed: float | None = None  # shared by the ranks on a node, unless they are pinned
    cpus_used: float | None = None
    processes: int | None = None
    memory_used_bytes: int | None = None
    memory_limit_bytes: int | None = None  # the job's limit on this node, else the machine's memory
    memory_charged_bytes: int | None = None  # all that counts against that limit, less file cache
    disk_read_bytes: int | None = None  # running total since this attempt's first poll
    disk_read_bytes_per_s: float | None = None
    oom_kills: int | None = None  # in the job's control group, since this attempt's first poll


class AllocatorEvent(Event, tag="allocator", frozen=True, kw_only=True):
    """PyTorch's CUDA allocator: a poll or, with `phase`, a reading taken inside a batch."""

    step: int | None = None
    index: int
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    retries: int | None = None
    out_of_memory_errors: int | None = None
    limit_bytes: int | None = None  # the device's memory, times this process's allowed fraction
    cumulative_bytes: int | None = None  # all that was ever allocated, freed since or not
    largest_new_bytes: int | None = None  # of the tensors that this batch's forward pass kept
    phase: Phase | None = None
    stage: Stage | None = None
    samples: int | None = None
    elements: int | None = None


class ModelEvent(Event, tag="model", frozen=True, kw_only=True):
    """A model's size. The `local_` fields are this rank's share; the others, the whole model."""

    step: int | None = None
    name: str | None = None
    parameters: int | None = None
    trainable_parameters: int | None = None
    parameter_bytes: int | None = None
    buffer_bytes: int | None = None
    gradient_bytes: int | None = None
    optimizer_bytes: int | None = None
    checkpoint_bytes: int | None = None
    local_parameter_bytes: int | None = None
    local_buffer_bytes: int | None = None
    local_gradient_bytes: int | None = None
    local_optimizer_bytes: int | None = None
    sharding: str | None = None
    lazy_parameters: int | None = None  # tensors with no shape yet, which the counts leave out
    meta_parameters: int | None = None  # tensors that have a shape and no storage


class MetricsEvent(Event, tag="metrics", frozen=True, kw_only=True, gc=False):
    """The user's own values."""

    step: int | None = None
    values: dict[str, Scalar]


class HealthEvent(Event, tag="health", frozen=True, kw_only=True):
    """Running totals of one sink, or the faults of one source, in this attempt."""

    sink: str | None = None
    source: str | None = None
    written: int | None = None
    dropped: int | None = None
    errors: int | None = None


class FindingEvent(Event, tag="finding", frozen=True, kw_only=True):
    """Something worth acting on, with its evidence."""

    step: int | None = None
    code: str
    severity: Literal["info", "warning", "critical"]
    message: str
    action: str | None = None
    evidence: dict[str, Scalar] = {}


class RunEvent(Event, tag="run", frozen=True, kw_only=True):
    """The start or the end of an attempt. An attempt that was killed outright has no end."""

    phase: Literal["start", "end"]
    step: int | None = None
    launcher: bool | None = None  # True where `trainvitals run` describes the command it ran
    # At the start:
    host: str | None = None
    pid: int | None = None
    local_rank: int | None = None
    world_size: int | None = None
    local_world_size: int | None = None
    process_start: float | None = None
    deadline: float | None = None  # when the scheduler's time limit ends, in Unix seconds
    # At the end:
    status: Literal["completed", "failed", "killed"] | None = None
    error_type: str | None = None
    error: str | None = None
    signal: str | None = None
    exit_code: int | None = None
    oom_killed: bool | None = None  # the kernel's count of kills for memory rose as it died


BUILT_IN_EVENTS: tuple[type[Event], ...] = (
    StepEvent,
    LoaderEvent,
    GpuEvent,
    HostEvent,
    AllocatorEvent,
    ModelEvent,
    MetricsEvent,
    HealthEvent,
    FindingEvent,
    RunEvent,
)


def wall_s(batch: StepEvent) -> float:
    """The time since the previous batch ended, as far as it was measured."""
    waits = (batch.data_wait_s or 0.0) + (batch.transfer_s or 0.0)
    return waits + (batch.compute_s or 0.0) + (batch.other_s or 0.0)


def kind_of(event_type: type[Event]) -> str:
    return str(event_type.__struct_config__.tag)


BUILT_IN_KINDS = tuple(map(kind_of, BUILT_IN_EVENTS))


def is_plugin_kind(kind: str) -> bool:
    """Whether `kind` has a dot, so it cannot clash with ours, and is safe as a file name."""
    return len(kind) <= _LONGEST_KIND and _PLUGIN_KIND.fullmatch(kind) is not None
