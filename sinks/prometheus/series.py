"""Events as Prometheus series: its names, its base units, and a bound on every label's values."""

import bisect
import hashlib
import itertools
import math
import threading
import time
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from trainvitals.pipeline.encoding import encodable
from trainvitals.pipeline.events import (
    AllocatorEvent,
    Event,
    FindingEvent,
    GpuEvent,
    HealthEvent,
    HostEvent,
    MetricsEvent,
    ModelEvent,
    StepEvent,
)
from trainvitals.pipeline.faults import Faults

Labels = tuple[tuple[str, str], ...]

OWN_LABELS = frozenset(
    {"rank", "stage", "phase", "le", "name", "code", "severity", "sink", "source"}
    | {"gpu", "uuid", "model", "reason"}
)
_PREFIX = "trainvitals_"
_MOST_SERIES = 200  # of one name
_LONGEST_VALUE = 200
_STALE_S = 300.0  # a poll this old no longer describes the present
_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, math.inf)


class _Figure(NamedTuple):
    """A name that ends in `_total` is a counter, and any other a gauge."""

    name: str
    help: str
    exponent: int = 0  # the power of ten that takes the event's field to base units


_Sample = tuple[_Figure, str, Labels, float]  # the text is a histogram's suffix

_FIELDS: dict[type[Event], dict[str, _Figure]] = {
    GpuEvent: {
        "util_pct": _Figure("gpu_utilization_ratio", "Share of time with a kernel running.", -2),
        "memory_util_pct": _Figure(
            "gpu_memory_utilization_ratio", "Share of time with memory being accessed.", -2
        ),
        "memory_used_bytes": _Figure("gpu_memory_used_bytes", "GPU memory in use by anyone."),
        "memory_free_bytes": _Figure("gpu_memory_free_bytes", "GPU memory that is free."),
        "memory_total_bytes": _Figure("gpu_memory_capacity_bytes", "GPU memory installed."),
        "job_memory_bytes": _Figure("gpu_job_memory_bytes", "GPU memory held by this job."),
        "other_memory_bytes": _Figure("gpu_other_memory_bytes", "GPU memory held by other jobs."),
        "other_processes": _Figure("gpu_other_processes", "Other jobs' processes on the GPU."),
        "temperature_c": _Figure("gpu_temperature_celsius", "GPU temperature."),
        "memory_temperature_c": _Figure("gpu_memory_temperature_celsius", "Memory temperature."),
        "fan_pct": _Figure("gpu_fan_speed_ratio", "Intended fan speed, of its maximum.", -2),
        "power_w": _Figure("gpu_power_watts", "Power drawn by the board."),
        "power_limit_w": _Figure("gpu_power_limit_watts", "Enforced power limit."),
        "energy_j": _Figure("gpu_energy_joules_total", "Energy used by the board."),
        "sm_clock_mhz": _Figure("gpu_sm_clock_hertz", "SM clock.", 6),
        "max_sm_clock_mhz": _Figure("gpu_max_sm_clock_hertz", "Highest SM clock.", 6),
        "memory_clock_mhz": _Figure("gpu_memory_clock_hertz", "Memory clock.", 6),
        "ecc_corrected": _Figure("gpu_ecc_corrected_errors_total", "Corrected ECC errors."),
        "ecc_uncorrected": _Figure("gpu_ecc_uncorrected_errors_total", "Uncorrected ECC errors."),
    },
    HostEvent: {
        "cpus_allowed": _Figure("host_cpus_allowed", "Cores that this rank may use."),
        "cpus_used": _Figure("host_cpus_used", "Cores that this rank and its workers use."),
        "processes": _Figure("host_processes", "This rank's processes, with its workers."),
        "memory_used_bytes": _Figure("host_memory_used_bytes", "Memory of those processes."),
        "memory_limit_bytes": _Figure("host_memory_limit_bytes", "The job's limit on this node."),
        "memory_charged_bytes": _Figure("host_memory_charged_bytes", "Use against that limit."),
        "disk_read_bytes": _Figure("host_disk_read_bytes_total", "Bytes read from storage."),
        "oom_kills": _Figure("host_oom_kills_total", "Processes killed for lack of memory."),
    },
    AllocatorEvent: {
        "allocated_bytes": _Figure("allocator_allocated_bytes", "GPU memory in tensors."),
        "reserved_bytes": _Figure("allocator_reserved_bytes", "GPU memory that PyTorch holds."),
        "peak_allocated_bytes": _Figure("allocator_peak_allocated_bytes", "Peak in tensors."),
        "peak_reserved_bytes": _Figure("allocator_peak_reserved_bytes", "Peak held by PyTorch."),
        "retries": _Figure("allocator_retries_total", "Allocations that flushed the cache."),
        "out_of_memory_errors": _Figure("allocator_oom_errors_total", "Allocations that failed."),
    },
    ModelEvent: {
        "parameters": _Figure("model_parameters", "Parameters of the whole model."),
        "trainable_parameters": _Figure("model_trainable_parameters", "Those that are trained."),
        "parameter_bytes": _Figure("model_parameter_bytes", "Size of the parameters."),
        "buffer_bytes": _Figure("model_buffer_bytes", "Size of the buffers."),
        "gradient_bytes": _Figure("model_gradient_bytes", "Size of the gradients."),
        "optimizer_bytes": _Figure("model_optimizer_bytes", "Size of the optimizer's state."),
        "checkpoint_bytes": _Figure("model_checkpoint_bytes", "Size of the saved state_dict."),
    },
    HealthEvent: {
        "written": _Figure("events_written_total", "Events that a sink has written."),
        "dropped": _Figure("events_dropped_total", "Events that a sink has lost."),
        "errors": _Figure("plugin_errors_total", "Faults of a sink or source."),
    },
}
_POLLED = (GpuEvent, HostEvent, AllocatorEvent)
_RUNNING = _Figure("running", "1 until the agent closes.")
_STEP = _Figure("step", "The step of the latest batch.")
_EPOCH = _Figure("epoch", "The epoch of the latest batch.")
_LAST_BATCH = _Figure("last_batch_timestamp_seconds", "When the latest batch ended.")
_BATCHES = _Figure("batches_total", "Batches that have ended.")
_SAMPLES = _Figure("samples_total", "Samples in those batches.")
_PHASES = _Figure("phase_seconds_total", "Wall-clock time, by where it went.")
_GPU_BUSY = _Figure("gpu_busy_seconds_total", "Time inside batches, on the GPU's clock.")
_GPU_IDLE = _Figure("gpu_idle_seconds_total", "Time between batches, on the GPU's clock.")
_DURATION = _Figure("batch_duration_seconds", "Time from one batch's end to the next's.")
_THROTTLED = _Figure("gpu_throttle_reason", "1 for each present reason for lower clocks.")
_METRIC = _Figure("metric", "The latest value logged under each name.")
_FINDINGS = _Figure("findings_total", "Findings published.")
_STEP_SUMS = (
    ("samples", _SAMPLES, ()),
    ("data_wait_s", _PHASES, (("phase", "data_wait"),)),
    ("transfer_s", _PHASES, (("phase", "transfer"),)),
    ("compute_s", _PHASES, (("phase", "compute"),)),
    ("other_s", _PHASES, (("phase", "other"),)),
    ("gpu_busy_s", _GPU_BUSY, ()),
    ("gpu_idle_s", _GPU_IDLE, ()),
)


class _Stage:
    def __init__(self) -> None:
        self.sums: dict[str, float] = {}
        self.buckets = [0] * len(_BUCKETS_S)
        self.duration_s = 0.0
        self.batches = 0

    def add(self, batch: StepEvent) -> None:
        self.batches += 1
        duration_s = None
        for field, figure, _ in _STEP_SUMS:
            value = getattr(batch, field)
            if value is not None and 0 <= value < math.inf:  # a counter never recovers from NaN
                self.sums[field] = self.sums.get(field, 0) + value
                if figure is _PHASES:
                    duration_s = (duration_s or 0) + value
        if duration_s is not None:
            self.buckets[bisect.bisect_left(_BUCKETS_S, duration_s)] += 1
            self.duration_s += duration_s


class Series(Collector):
    """Keeps little but the latest events; series are worked out when they are asked for."""

    def __init__(self, labels: dict[str, str], faults: Faults) -> None:
        self._labels = {name: encodable(value) for name, value in labels.items()}
        self._faults = faults
        self._clock = time.monotonic
        self._lock = threading.Lock()  # scrapes come from the server's threads
        self._running = True
        self._latest: dict[type[Event], dict[Labels, tuple[Event, float]]] = {
            event_type: {} for event_type in _FIELDS
        }
        self._last_batch: StepEvent | None = None
        self._stages: dict[str, _Stage] = {}
        self._metrics: dict[str, float] = {}
        self._findings: dict[Labels, int] = {}

    def update(self, events: Sequence[Event]) -> None:
        now = self._clock()
        with self._lock:
            for event in events:
                if isinstance(event, StepEvent):
                    self._add_batch(event)
                elif isinstance(event, MetricsEvent):
                    self._set_metrics(event)
                elif isinstance(event, FindingEvent):
                    labels = _clean(code=event.code, severity=event.severity)
                    if self._has_room(self._findings, labels, "finding codes"):
                        self._findings[labels] = self._findings.get(labels, 0) + 1
                elif (latest := self._latest.get(type(event))) is not None:
                    labels = _identity(event)
                    if not _in_batch(event) and self._has_room(latest, labels, event.kind):
                        latest[labels] = event, now

    def end(self) -> None:
        self._running = False

    def collect(self) -> Iterable[Metric]:
        families: dict[_Figure, Metric] = {}
        with self._lock:
            for figure, suffix, labels, value in self._samples():
                if figure not in families:
                    families[figure] = _family(figure)
                families[figure].add_sample(
                    _PREFIX + figure.name + suffix, self._labels | dict(labels), value
                )
        return families.values()

    def _add_batch(self, batch: StepEvent) -> None:
        self._last_batch = batch
        if batch.stage not in self._stages:
            if not self._has_room(self._stages, batch.stage, "stages"):
                return
            self._stages[batch.stage] = _Stage()
        self._stages[batch.stage].add(batch)

    def _set_metrics(self, event: MetricsEvent) -> None:
        for name, value in event.values.items():
            if isinstance(value, str):
                continue
            label = name if name in self._metrics else _label_value(name)
            if self._has_room(self._metrics, label, "metric names"):
                try:
                    self._metrics[label] = float(value)
                except OverflowError:
                    self._metrics[label] = math.inf if value > 0 else -math.inf

    def _has_room(self, known: Collection[object], key: object, what: str) -> bool:
        if key in known or len(known) < _MOST_SERIES:
            return True
        message = f"more than {_MOST_SERIES} {what}; further ones are left out of Prometheus"
        self._faults.notice("prometheus", message)
        return False

    def _samples(self) -> Iterable[_Sample]:
        yield _RUNNING, "", (), self._running
        if (batch := self._last_batch) is not None:
            yield _STEP, "", (), batch.step
            yield _LAST_BATCH, "", (), batch.time
            if batch.epoch is not None:
                yield _EPOCH, "", (), batch.epoch
        for name, stage in self._stages.items():
            yield from _stage_samples(_clean(stage=name), stage)
        for name, value in self._metrics.items():
            yield _METRIC, "", (("name", name),), value
        for labels, count in self._findings.items():
            yield _FINDINGS, "", labels, count
        now = self._clock()
        for event_type, latest in self._latest.items():
            for labels, (event, at) in latest.items():
                current = event_type not in _POLLED or (self._running and now - at < _STALE_S)
                yield from _field_samples(event, labels, current)


def _stage_samples(labels: Labels, stage: _Stage) -> Iterable[_Sample]:
    yield _BATCHES, "", labels, stage.batches
    for field, figure, more in _STEP_SUMS:
        if field in stage.sums:
            yield figure, "", labels + more, stage.sums[field]
    if timed := sum(stage.buckets):
        for bound, count in zip(_BUCKETS_S, itertools.accumulate(stage.buckets), strict=True):
            text = "+Inf" if bound == math.inf else str(float(bound))
            yield _DURATION, "_bucket", (*labels, ("le", text)), count
        yield _DURATION, "_count", labels, timed
        yield _DURATION, "_sum", labels, stage.duration_s


def _field_samples(event: Event, labels: Labels, current: bool) -> Iterable[_Sample]:
    for field, figure in _FIELDS[type(event)].items():
        value = getattr(event, field)
        if value is not None and (current or figure.name.endswith("_total")):
            yield figure, "", labels, _scaled(value, figure.exponent)
    if current and isinstance(event, GpuEvent):
        for reason in dict.fromkeys(event.throttle_reasons or ()):
            yield _THROTTLED, "", labels + _clean(reason=reason), 1


def _scaled(value: float, exponent: int) -> float:
    # Dividing keeps 57 % at 0.57, where multiplying by 0.01 would not.
    return float(value * 10**exponent if exponent >= 0 else value / 10**-exponent)


def _family(figure: _Figure) -> Metric:
    name = _PREFIX + figure.name
    if name.endswith("_total"):
        return Metric(name.removesuffix("_total"), figure.help, "counter")
    return Metric(name, figure.help, "histogram" if figure is _DURATION else "gauge")


def _identity(event: Event) -> Labels:
    if isinstance(event, GpuEvent):
        return _clean(gpu=event.index, uuid=event.uuid, model=event.name)
    if isinstance(event, AllocatorEvent):
        return _clean(gpu=event.index)
    if isinstance(event, ModelEvent):
        return _clean(model=event.name)
    if isinstance(event, HealthEvent):
        return _clean(sink=event.sink, source=event.source)
    return ()


def _in_batch(event: Event) -> bool:
    """Such a reading has only some of a poll's fields."""
    return isinstance(event, AllocatorEvent) and event.phase is not None


def _clean(**labels: object) -> Labels:
    present = ((name, value) for name, value in labels.items() if value not in (None, ""))
    return tuple((name, _label_value(str(value))) for name, value in present)


def _label_value(text: str) -> str:
    text = encodable(text)
    if len(text) <= _LONGEST_VALUE:
        return text
    digest = hashlib.sha256(text.encode()).hexdigest()[:8]  # keeps long names apart
    return f"{text[: _LONGEST_VALUE - len(digest) - 1]}~{digest}"
