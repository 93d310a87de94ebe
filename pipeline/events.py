"""The typed events that travel on the bus. A field that was not measured is None."""

import re
import time as clock
from typing import Annotated, Literal

import msgspec

from trainvitals.pipeline.figures import Figure

Stage = Literal["train", "val", "test", "predict"]
Phase = Literal["start", "forward", "backward", "optimizer", "end"]
Scalar = bool | int | float | str

# The sources and the report must agree on these.
WARM_UP_BATCHES = 3  # of training, which count as start-up
LONG_STEP_S, LONG_STEP_FACTOR = 0.1, 3  # a step is long beyond both: in seconds, and in usual steps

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
    samples: Annotated[int | None, Figure("samples", adds="sum", logged=False)] = None
    elements: int | None = None  # in the batch's first tensor: tells long batches from short ones
    data_wait_s: Annotated[float | None, Figure("data wait", "s", "part")] = None
    transfer_s: Annotated[float | None, Figure("transfer", "s", "part")] = None
    compute_s: Annotated[float | None, Figure("compute", "s", "part")] = None
    other_s: Annotated[float | None, Figure("other", "s", "part")] = None
    # These three are parts of compute_s.
    forward_s: Annotated[float | None, Figure("forward pass", "s", "sum")] = None
    backward_s: Annotated[float | None, Figure("backward pass", "s", "sum")] = None
    optimizer_s: Annotated[float | None, Figure("optimizer step", "s", "sum")] = None
    # Part of other_s.
    checkpoint_s: Annotated[float | None, Figure("checkpoints", "s", "sum", logged=False)] = None
    # On the GPU's clock: this batch's transfer and compute, and all else since the previous one's.
    gpu_busy_s: Annotated[float | None, Figure("GPU time in batches", "s", "sum")] = None
    gpu_idle_s: Annotated[float | None, Figure("GPU time between batches", "s", "sum")] = None
    gpu_util_start_pct: float | None = None
    gpu_util_end_pct: float | None = None
    tokens: Annotated[int | None, Figure("tokens", adds="sum", logged=False)] = None
    padding: Annotated[int | None, Figure("padding positions", adds="sum", logged=False)] = None
    # The part of gpu_idle_s that passed in fetches.
    gpu_wait_s: Annotated[float | None, Figure("GPU time in fetches", "s", "sum")] = None
    # Parts of gpu_busy_s. Short batches have the last three only now and then.
    gpu_transfer_s: float | None = None
    gpu_forward_s: float | None = None
    gpu_backward_s: float | None = None
    gpu_optimizer_s: float | None = None
    gpu_lead_s: float | None = None  # the furthest that the host ran ahead of the GPU
    device: str | None = None  # the accelerator, such as cuda:1 or mps
    # The part of gpu_wait_s in which the GPU had run out of earlier work.
    gpu_starved_s: Annotated[float | None, Figure("GPU starved of data", "s", "sum")] = None
    gpu_optimizer_lead_s: float | None = None  # the host's least lead around the optimizer step
    gpu_paced_s: float | None = None  # the passes and steps at whose end the GPU had caught up

    @property
    def wall_s(self) -> float:
        """The time since the previous batch ended, as far as it was measured."""
        waits = (self.data_wait_s or 0.0) + (self.transfer_s or 0.0)
        return waits + (self.compute_s or 0.0) + (self.other_s or 0.0)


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
    framework: str | None = None  # whose words advice is given in, such as "huggingface"


class GpuEvent(Event, tag="gpu", frozen=True, kw_only=True):
    """One poll of one GPU."""

    step: int | None = None
    index: int
    uuid: str | None = None
    parent_uuid: str | None = None  # of a MIG instance: the GPU whose power and energy it shares
    name: str | None = None
    util_pct: Annotated[
        float | None, Figure("GPU utilisation", "%", series="gpu_utilization_ratio", charted=True)
    ] = None
    memory_util_pct: Annotated[
        float | None, Figure("GPU memory activity", "%", series="gpu_memory_utilization_ratio")
    ] = None
    memory_used_bytes: Annotated[int | None, Figure("GPU memory", "bytes", charted=True)] = None
    memory_free_bytes: Annotated[int | None, Figure("free GPU memory", "bytes", logged=False)] = (
        None
    )
    memory_total_bytes: Annotated[
        int | None,
        Figure(
            "installed GPU memory",
            "bytes",
            "latest",
            series="gpu_memory_capacity_bytes",
            logged=False,
        ),
    ] = None
    job_memory_bytes: Annotated[
        int | None, Figure("this job's GPU memory", "bytes", logged=False)
    ] = None
    # Held by processes proven not to be this job's.
    other_memory_bytes: Annotated[
        int | None, Figure("other jobs' GPU memory", "bytes", logged=False)
    ] = None
    other_processes: Annotated[int | None, Figure("other jobs' processes", logged=False)] = None
    temperature_c: Annotated[float | None, Figure("GPU temperature", "C", charted=True)] = None
    memory_temperature_c: Annotated[float | None, Figure("GPU memory temperature", "C")] = None
    fan_pct: Annotated[float | None, Figure("fan speed", "%", series="gpu_fan_speed_ratio")] = None
    power_w: Annotated[float | None, Figure("GPU power", "W", charted=True)] = None
    power_limit_w: Annotated[float | None, Figure("power limit", "W", "latest", logged=False)] = (
        None
    )
    # Running total since this attempt's first poll.
    energy_j: Annotated[float | None, Figure("GPU energy", "J", "total")] = None
    energy_source: Literal["counter", "integrated"] | None = None
    sm_clock_mhz: Annotated[int | None, Figure("SM clock", "MHz", charted=True)] = None
    max_sm_clock_mhz: Annotated[
        int | None, Figure("highest SM clock", "MHz", "latest", logged=False)
    ] = None
    memory_clock_mhz: Annotated[int | None, Figure("memory clock", "MHz", logged=False)] = None
    # idle, application_clocks, power_cap, hardware_slowdown, sync_boost, software_thermal,
    # hardware_thermal, power_brake, display_clock
    throttle_reasons: tuple[str, ...] | None = None
    ecc_corrected: Annotated[
        int | None,
        Figure(
            "corrected ECC errors",
            adds="total",
            series="gpu_ecc_corrected_errors_total",
            logged=False,
        ),
    ] = None
    ecc_uncorrected: Annotated[
        int | None,
        Figure(
            "uncorrected ECC errors",
            adds="total",
            series="gpu_ecc_uncorrected_errors_total",
            logged=False,
        ),
    ] = None
    default_power_limit_w: float | None = None  # the board's own, before anyone changed it
    assumed: bool | None = None  # true while nothing shows that this GPU is the job's
    util_window_s: float | None = None  # the time that util_pct covers, where that is known


class HostEvent(Event, tag="host", frozen=True, kw_only=True):
    """One poll of this rank's process tree. Other ranks are left out, so ranks add up."""

    step: int | None = None
    # Shared by the ranks on a node, unless they are pinned.
    cpus_allowed: Annotated[float | None, Figure("CPUs allowed", adds="latest", logged=False)] = (
        None
    )
    cpus_used: Annotated[float | None, Figure("CPUs used", charted=True)] = None
    processes: Annotated[int | None, Figure("processes", logged=False)] = None
    memory_used_bytes: Annotated[int | None, Figure("host memory", "bytes", charted=True)] = None
    # The job's limit on this node, else the machine's memory.
    memory_limit_bytes: Annotated[
        int | None, Figure("host memory limit", "bytes", "latest", logged=False)
    ] = None
    # All that counts against that limit, less file cache.
    memory_charged_bytes: Annotated[
        int | None, Figure("memory charged to the limit", "bytes", logged=False)
    ] = None
    # Running total since this attempt's first poll.
    disk_read_bytes: Annotated[int | None, Figure("disk reads", "bytes", "total", logged=False)] = (
        None
    )
    disk_read_bytes_per_s: Annotated[
        float | None, Figure("disk read rate", "bytes/s", exported=False)
    ] = None
    # In the job's control group, since this attempt's first poll.
    oom_kills: Annotated[
        int | None, Figure("kills for lack of memory", adds="total", logged=False)
    ] = None


class AllocatorEvent(Event, tag="allocator", frozen=True, kw_only=True):
    """PyTorch's CUDA allocator: a poll or, with `phase`, a reading taken inside a batch."""

    step: int | None = None
    index: int
    allocated_bytes: Annotated[int | None, Figure("GPU memory in tensors", "bytes")] = None
    reserved_bytes: Annotated[int | None, Figure("GPU memory held by PyTorch", "bytes")] = None
    peak_allocated_bytes: Annotated[int | None, Figure("peak in tensors", "bytes", "latest")] = None
    peak_reserved_bytes: Annotated[
        int | None, Figure("peak held by PyTorch", "bytes", "latest", logged=False)
    ] = None
    retries: Annotated[int | None, Figure("allocations that flushed the cache", adds="total")] = (
        None
    )
    out_of_memory_errors: Annotated[
        int | None,
        Figure(
            "allocations that failed",
            adds="total",
            series="allocator_oom_errors_total",
            logged=False,
        ),
    ] = None
    limit_bytes: int | None = None  # the device's memory, times this process's allowed fraction
    cumulative_bytes: int | None = None  # all that was ever allocated, freed since or not
    largest_new_bytes: int | None = None  # of the tensors that this batch's forward pass kept
    phase: Phase | None = None
    stage: Stage | None = None
    samples: int | None = None
    elements: int | None = None
    released_bytes: int | None = None  # all that the cache ever gave back to the driver
    cudnn_benchmark: bool | None = None  # at `start`: whether cuDNN tries out its algorithms


class ModelEvent(Event, tag="model", frozen=True, kw_only=True):
    """A model's size. The `local_` fields are this rank's share; the others, the whole model."""

    step: int | None = None
    name: str | None = None
    parameters: Annotated[int | None, Figure("parameters", adds="latest")] = None
    trainable_parameters: Annotated[int | None, Figure("trainable parameters", adds="latest")] = (
        None
    )
    parameter_bytes: Annotated[int | None, Figure("weights", "bytes", "latest")] = None
    buffer_bytes: Annotated[int | None, Figure("buffers", "bytes", "latest", logged=False)] = None
    gradient_bytes: Annotated[int | None, Figure("gradients", "bytes", "latest")] = None
    optimizer_bytes: Annotated[int | None, Figure("optimizer state", "bytes", "latest")] = None
    checkpoint_bytes: Annotated[int | None, Figure("saved state_dict", "bytes", "latest")] = None
    local_parameter_bytes: int | None = None
    local_buffer_bytes: int | None = None
    local_gradient_bytes: int | None = None
    local_optimizer_bytes: int | None = None
    sharding: str | None = None
    lazy_parameters: int | None = None  # tensors with no shape yet, which the counts leave out
    meta_parameters: int | None = None  # tensors that have a shape and no storage
    flops_per_sample: float | None = None  # forward and backward
    flops_per_token: float | None = None
    peak_flops: float | None = None  # of this rank's device, in a second
    flops_note: str | None = None  # why there is no count


class MetricsEvent(Event, tag="metrics", frozen=True, kw_only=True, gc=False):
    """The user's own values."""

    step: int | None = None
    values: dict[str, Scalar]


class HealthEvent(Event, tag="health", frozen=True, kw_only=True):
    """Running totals of one sink, or the faults of one source, in this attempt."""

    sink: str | None = None
    source: str | None = None
    written: Annotated[
        int | None,
        Figure("events written", adds="total", series="events_written_total", logged=False),
    ] = None
    dropped: Annotated[
        int | None, Figure("events lost", adds="total", series="events_dropped_total", logged=False)
    ] = None
    errors: Annotated[
        int | None,
        Figure("faults of a plugin", adds="total", series="plugin_errors_total", logged=False),
    ] = None


class FindingEvent(Event, tag="finding", frozen=True, kw_only=True):
    """Something worth acting on, with its evidence."""

    step: int | None = None
    code: str
    severity: Literal["info", "warning", "critical"]
    message: str
    action: str | None = None
    evidence: dict[str, Scalar] = {}
    origin: str | None = None  # the plugin or program that found it, if the report's rules did not


class CostEvent(Event, tag="cost", frozen=True, kw_only=True):
    """A running total of the time spent on one thing since warm-up, in this attempt.

    The latest event with the same fields, apart from the totals and `reason`, holds.
    """

    step: int | None = None
    cause: str
    stage: Stage | None = None
    name: str | None = None  # of a callback's hook or a logger's method, with its class
    inside: str | None = None  # the Recorder's activity whose time also holds this
    file: str | None = None
    line: int | None = None
    function: str | None = None
    seconds: float
    count: int | None = None  # how often it happened, where it was timed exactly
    samples: int | None = None  # how often it was seen, where stacks were sampled
    reason: str | None = None  # for the latest recompilation


class HyperparametersEvent(Event, tag="hyperparameters", frozen=True, kw_only=True):
    """Settings of the run, with secrets masked. Later ones add to earlier ones."""

    values: dict[str, Scalar]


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
    lead_in_s: float | None = None  # since the process began, or its previous attempt ended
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
    CostEvent,
    HyperparametersEvent,
    RunEvent,
)


def kind_of(event_type: type[Event]) -> str:
    return str(event_type.__struct_config__.tag)


BUILT_IN_KINDS = tuple(map(kind_of, BUILT_IN_EVENTS))


def is_plugin_kind(kind: str) -> bool:
    """Whether `kind` has a dot, so it cannot clash with ours, and is safe as a file name."""
    return len(kind) <= _LONGEST_KIND and _PLUGIN_KIND.fullmatch(kind) is not None
