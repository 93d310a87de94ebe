"""The report as data. Every field is a key of `report --json`; what is unknown is None."""

from typing import Literal

import msgspec

from trainvitals.pipeline.events import Scalar
from trainvitals.report.aggregate.batch_forecast import BatchForecast

Verdict = Literal["input_bound", "compute_bound", "overhead_bound", "straggler", "inconclusive"]
Cause = Literal[
    "exception", "cuda_out_of_memory", "host_out_of_memory", "time_limit", "signal", "unknown"
]
Certainty = Literal["certain", "likely", "possible"]


class Finding(msgspec.Struct, kw_only=True):
    code: str
    severity: Literal["info", "warning", "critical"] = "warning"
    message: str
    action: str | None
    evidence: dict[str, Scalar]


class TimeSpent(msgspec.Struct, kw_only=True):
    """All attempts, averaged over ranks. The parts add up to `wall_s`."""

    wall_s: float
    startup_s: float | None = None
    data_wait_s: float | None = None
    compute_s: float | None = None
    validation_s: float | None = None
    checkpoint_s: float | None = None
    other_s: float | None = None


class StepTime(msgspec.Struct, kw_only=True):
    mean_s: float
    p50_s: float
    p90_s: float
    p99_s: float
    max_s: float


class ModelSize(msgspec.Struct, kw_only=True):
    name: str | None
    parameters: int | None
    trainable_parameters: int | None
    parameter_bytes: int | None
    gradient_bytes: int | None
    optimizer_bytes: int | None
    checkpoint_bytes: int | None
    sharding: str | None
    held_bytes: int | None  # weights, buffers, gradients and optimizer state, over all ranks


class GpuUse(msgspec.Struct, kw_only=True):
    host: str | None
    index: int
    uuid: str | None
    name: str | None
    util_pct: float | None
    peak_memory_bytes: int | None
    memory_total_bytes: int | None
    power_w: float | None
    peak_temperature_c: float | None


class HostUse(msgspec.Struct, kw_only=True):
    host: str | None
    cpus_allowed: float | None
    cpus_used: float | None
    peak_memory_bytes: int | None
    memory_limit_bytes: int | None


class RankSummary(msgspec.Struct, kw_only=True):
    """Times are means over steady training batches."""

    rank: int
    host: str | None = None
    status: str
    last_step: int | None = None
    samples_per_s: float | None = None
    step_s: float | None = None
    data_wait_s: float | None = None
    compute_s: float | None = None
    backward_s: float | None = None


class MemoryTrend(msgspec.Struct, kw_only=True):
    last_bytes: int
    limit_bytes: int | None
    growth_bytes_per_s: float | None  # None unless it was climbing steadily


class PostMortem(msgspec.Struct, kw_only=True):
    cause: Cause
    certainty: Certainty | None
    message: str
    action: str
    last_step: int | None
    first_stopped_rank: int | None
    host_memory: MemoryTrend | None
    gpu_memory: MemoryTrend | None


class Request(msgspec.Struct, kw_only=True):
    margin_frac: float
    sbatch: list[str]
    notes: list[str]


class Report(msgspec.Struct, kw_only=True):
    dir: str
    status: str
    verdict: Verdict
    summary: str
    advice: str | None
    ranks: int | None
    attempts: int
    last_step: int | None
    data_wait_frac: float | None
    gpu_idle_frac: float | None
    speedup_if_fed: float | None
    num_workers: int | None
    advised_num_workers: int | None
    straggler_rank: int | None
    straggler_cause: Literal["loader", "compute"] | None
    batch_size: int | None
    max_batch_size: int | None
    samples_per_s: float | None
    gpu_hours: float | None
    energy_j: float | None
    dropped_events: int | None
    findings: list[Finding]
    post_mortem: PostMortem | None
    time: TimeSpent
    step_time: StepTime | None
    batch_forecast: BatchForecast | None
    model: ModelSize | None
    gpus: list[GpuUse]
    hosts: list[HostUse]
    per_rank: list[RankSummary]
    metrics: dict[str, Scalar]
    request: Request
    paper_paragraph: str
    problems: list[str]
