"""Findings about memory that keeps growing."""

from collections.abc import Sequence

from trainvitals.report.aggregate.hardware import Gpu, Memory, gpu_memory
from trainvitals.report.aggregate.history import ProcessAttempt
from trainvitals.report.aggregate.series import Climb, steady_climb
from trainvitals.report.rules.findings.gpus import gpu_name
from trainvitals.report.rules.registry import Found, finding
from trainvitals.report.rules.summary import RunSummary
from trainvitals.report.units import duration, one_line, size

_SMALLEST_CREEP_FRAC = 0.02
_CACHE_FRAC = 0.75
_URGENT_S = 3600.0

Pool = tuple[str, Memory | None, ProcessAttempt]  # its name, and a process that uses it


@finding("Host memory keeps growing", live="once_settled")
def host_memory_creep(run: RunSummary) -> Found | None:
    nodes = run.hardware.polled_nodes
    return _soonest_full(
        [
            (
                "Host memory" + f" on {one_line(node.host or '?', 60)}" * (len(nodes) > 1),
                node.memory(),
                node.processes[0],
            )
            for node in nodes
        ]
    )


@finding("GPU memory keeps growing", live="once_settled")
def gpu_memory_creep(run: RunSummary) -> Found | None:
    pools: list[Pool] = []
    for gpu in run.hardware.current_gpus:
        process, readings = max(gpu.observations, key=lambda observation: observation[1].span_s)
        memory = gpu_memory(process, readings)
        if memory and memory.climb and not _only_the_cache(run, gpu, memory.climb):
            pools.append((f"Memory on {gpu_name([gpu], run.hardware)}", memory, process))
    return _soonest_full(pools)


def _only_the_cache(run: RunSummary, gpu: Gpu, climb: Climb) -> bool:
    """PyTorch's cache may grow until the GPU is full, and is emptied when memory is needed."""
    uuid, cache_per_s = gpu.readings[-1].last.uuid, 0.0
    for process in run.history.main:
        own = process.gpus.get(uuid or gpu.index)
        index = own.last.index if own else None if process.gpus else gpu.index
        if process.host == gpu.host and index is not None and index in process.allocators:
            counts, since = process.allocators[index], process.steps.warm_since or process.began
            reserved, *tensors = (
                found.per_s if (found := steady_climb(series, since)) else 0.0
                for series in (
                    counts.reserved_bytes,
                    counts.allocated_bytes,
                    counts.peak_allocated_bytes,
                )
            )
            cache_per_s += reserved - max(tensors)
    return cache_per_s >= climb.per_s * _CACHE_FRAC


def _seconds_left(memory: Memory | None, process: ProcessAttempt) -> float | None:
    """Until the limit, if the memory climbs in earnest and the job's time does not end first."""
    if memory is None or memory.climb is None or not memory.limit_bytes:
        return None
    if memory.climb.per_s * memory.climb.span_s < memory.limit_bytes * _SMALLEST_CREEP_FRAC:
        return None
    left_s = max(memory.limit_bytes - memory.last_bytes, 0) / memory.climb.per_s
    deadline = process.start.deadline if process.start else None
    return None if deadline and process.latest + left_s > deadline else left_s


def _soonest_full(pools: Sequence[Pool]) -> Found | None:
    creeping = [
        (left_s, name, memory, memory.climb)
        for name, memory, process in pools
        if (left_s := _seconds_left(memory, process)) is not None and memory and memory.climb
    ]
    if not creeping:
        return None
    left_s, name, memory, climb = min(creeping, key=lambda pool: pool[0])
    return Found(
        f"{name} grows by {size(climb.per_s * 60)} a minute. At {size(memory.last_bytes)} of "
        f"{size(memory.limit_bytes)}, that leaves about {duration(left_s)}.",
        "Look for something kept from every step, such as a list of losses or outputs that are "
        "not detached.",
        {
            "growth_bytes_per_s": climb.per_s,
            "used_bytes": round(memory.last_bytes),
            "limit_bytes": memory.limit_bytes,
            "time_left_s": left_s,
        },
        "critical" if left_s < _URGENT_S else "warning",
    )
