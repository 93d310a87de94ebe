"""Things worth acting on. Each check is a pure function of the run's summary."""

from collections import Counter
from collections.abc import Iterator, Sequence

from trainvitals.pipeline.events import Scalar
from trainvitals.report.aggregate.hardware import Gpu, Hardware, Memory, gpu_memory
from trainvitals.report.aggregate.history import History, ProcessAttempt, world_size
from trainvitals.report.aggregate.readings import highest
from trainvitals.report.results import Finding
from trainvitals.report.units import duration, one_line, percent, plural, size

# A report works these out afresh from all ranks, so what was recorded on the way is left out.
_DERIVED_CODES = frozenset(
    {
        "starved",
        "idle_gpu",
        "thermal_throttling",
        "power_throttling",
        "shared_gpu",
        "gpu_errors",
        "host_memory_creep",
        "gpu_memory_creep",
        "slow_checkpoints",
        "lost_events",
    }
)
_IDLE_POLLS_FRAC = 0.9
IDLE_S = 30.0
_WORKING_UTIL_PCT = 10
_TROUBLED_POLLS_FRAC = 0.1
_FEWEST_TROUBLED_POLLS = 3
_SMALLEST_INTRUDER_BYTES = 100e6
_SMALLEST_CREEP_FRAC = 0.02
_URGENT_S = 3600.0
_CHECKPOINT_FRAC = 0.1
_SLOW_CHECKPOINT_S = 0.1
_CHECKPOINTS_S = 0.5


def resource_findings(history: History, hardware: Hardware) -> list[Finding]:
    return [
        *_memory_creep(hardware),
        *_idle_gpus(history, hardware),
        *_throttling(hardware),
        *_shared_gpus(hardware),
        *_gpu_errors(hardware),
        *slow_checkpoints(history),
        *_lost_events(history),
    ]


def recorded_findings(history: History) -> list[Finding]:
    """The latest of each that only the running job could know: the watchdog's, and plugins'."""
    latest = {}
    for stay in sorted(history.stays, key=lambda stay: (stay.attempt, -stay.rank)):
        for code, event in stay.findings.items():
            if code not in _DERIVED_CODES:
                latest[code] = Finding(
                    code=code,
                    severity=event.severity,
                    message=event.message,
                    action=event.action,
                    evidence={"rank": stay.rank, "attempt": stay.attempt, **event.evidence},
                )
    return list(latest.values())


def known(**figures: Scalar | None) -> dict[str, Scalar]:
    return {name: value for name, value in figures.items() if value is not None}


def _name(gpus: Sequence[Gpu], hardware: Hardware) -> str:
    """The first of these GPUs, and how many more there are."""
    first = gpus[0]
    name = f"GPU {first.index}"
    if first.host and len({gpu.host for gpu in hardware.gpus}) > 1:
        name += f" on {one_line(first.host, 60)}"
    return name + (f" (and {len(gpus) - 1} more)" if len(gpus) > 1 else "")


def _identity(gpus: Sequence[Gpu]) -> dict[str, Scalar]:
    return known(gpu=gpus[0].index, host=gpus[0].host, gpus=len(gpus))


def idle_gpus(history: History, hardware: Hardware) -> list[Gpu]:
    gpus = hardware.current_gpus
    idle = [
        gpu
        for gpu in gpus
        if gpu.span_s >= IDLE_S
        and gpu.idle_frac >= _IDLE_POLLS_FRAC
        and (hardware.training_util_pct(gpu) or 0.0) < _WORKING_UTIL_PCT  # else start-up was long
    ]
    # If steps were timed on a GPU that looks idle, it is starved rather than spare.
    working = sum(stay.steps.lately().gpu_idle_frac is not None for stay in history.main)
    idle.sort(
        key=lambda gpu: (-gpu.idle_frac, highest(r.own_bytes.peak for r in gpu.readings) or 0)
    )
    return idle[: max(len(gpus) - working, 0)]


def _idle_gpus(history: History, hardware: Hardware) -> Iterator[Finding]:
    if idle := idle_gpus(history, hardware):
        some_work = len(idle) < len(hardware.current_gpus)
        yield Finding(
            code="idle_gpu",
            message=f"{_name(idle, hardware)} did nothing in {percent(idle[0].idle_frac)} of its "
            f"readings over {duration(idle[0].span_s)}.",
            action="Request fewer GPUs, or train on all of them."
            if some_work
            else "Check that the model is on the GPU, or request no GPU.",
            evidence={**_identity(idle), "idle_frac": idle[0].idle_frac, "span_s": idle[0].span_s},
        )


def _troubled(hardware: Hardware, counter: str) -> tuple[list[Gpu], float]:
    """The GPUs on which this count of polls is high, worst first, and the worst one's share."""
    shares = []
    for gpu in hardware.gpus:
        polls = sum(getattr(readings, counter) for readings in gpu.readings)
        if polls >= max(_FEWEST_TROUBLED_POLLS, gpu.polls * _TROUBLED_POLLS_FRAC):
            shares.append((polls / gpu.polls, gpu))
    shares.sort(key=lambda pair: -pair[0])
    return [gpu for _, gpu in shares], shares[0][0] if shares else 0.0


def _throttling(hardware: Hardware) -> Iterator[Finding]:
    for code, counter, reason, action in (
        ("thermal_throttling", "hot_polls", "heat", "Have its cooling checked, or avoid the node."),
        (
            "power_throttling",
            "power_throttled_polls",
            "its power limit or supply",
            "Have its power limit and supply checked, or avoid the node.",
        ),
    ):
        gpus, share = _troubled(hardware, counter)
        if not gpus:
            continue
        last = gpus[0].readings[-1].last
        clocks = [r.slowest_clock_mhz for r in gpus[0].readings if r.slowest_clock_mhz]
        slowest = min(clocks, default=None)
        message = f"{_name(gpus, hardware)} was slowed by {reason} in {percent(share)} of readings"
        if slowest and last.max_sm_clock_mhz:
            message += f", down to {slowest} of {last.max_sm_clock_mhz} MHz"
        yield Finding(
            code=code,
            message=f"{message}.",
            action=action,
            evidence=_identity(gpus)
            | known(
                throttled_frac=share,
                slowest_clock_mhz=slowest,
                peak_temperature_c=gpus[0].use().peak_temperature_c,
                power_limit_w=last.power_limit_w,
            ),
        )


def _shared_gpus(hardware: Hardware) -> Iterator[Finding]:
    def held(gpu: Gpu) -> int | None:
        return highest(readings.peak_other_bytes for readings in gpu.readings)

    gpus, _ = _troubled(hardware, "shared_polls")
    gpus = [
        gpu for gpu in gpus if (held(gpu) or _SMALLEST_INTRUDER_BYTES) >= _SMALLEST_INTRUDER_BYTES
    ]
    if gpus:
        share = sum(readings.shared_polls for readings in gpus[0].readings) / gpus[0].polls
        holding = f", holding up to {size(held(gpus[0]))}" if held(gpus[0]) else ""
        yield Finding(
            code="shared_gpu",
            message=f"Another process was on {_name(gpus, hardware)} in {percent(share)} of "
            f"readings{holding}.",
            action="Find it with `nvidia-smi`, or move to a GPU of your own.",
            evidence=_identity(gpus) | known(shared_frac=share, other_memory_bytes=held(gpus[0])),
        )


def _gpu_errors(hardware: Hardware) -> Iterator[Finding]:
    def errors(gpu: Gpu) -> int:
        counts = [(r.first.ecc_uncorrected, r.last.ecc_uncorrected) for r in gpu.readings]
        return sum(last - first for first, last in counts if first is not None and last)

    if gpus := [gpu for gpu in hardware.gpus if errors(gpu) > 0]:
        yield Finding(
            code="gpu_errors",
            severity="critical",
            message=f"{_name(gpus, hardware)} had "
            f"{plural(errors(gpus[0]), 'uncorrected memory error')} during the run.",
            action="Report the GPU, and distrust what it computed since.",
            evidence={**_identity(gpus), "ecc_uncorrected": errors(gpus[0])},
        )


def _seconds_left(memory: Memory | None, stay: ProcessAttempt) -> float | None:
    """Until the limit, if the memory climbs in earnest and the job's time does not end first."""
    if memory is None or memory.climb is None or not memory.limit_bytes:
        return None
    if memory.climb.per_s * memory.climb.span_s < memory.limit_bytes * _SMALLEST_CREEP_FRAC:
        return None
    left_s = max(memory.limit_bytes - memory.last_bytes, 0) / memory.climb.per_s
    deadline = stay.start.deadline if stay.start else None
    return None if deadline and stay.latest + left_s > deadline else left_s


def _memory_creep(hardware: Hardware) -> Iterator[Finding]:
    hosts = [
        (f"Host memory on {one_line(node.host or '?', 60)}", node.memory(), node.stays[0])
        for node in hardware.watched_nodes
    ]
    if len(hosts) == 1:
        hosts = [("Host memory", *hosts[0][1:])]
    gpus = []
    for gpu in hardware.current_gpus:
        stay, readings = max(gpu.watches, key=lambda watch: watch[1].span_s)
        memory = gpu_memory(stay, readings)
        if memory and memory.climb:
            gpus.append((f"Memory on {_name([gpu], hardware)}", memory, stay))
    for code, pools in (("host_memory_creep", hosts), ("gpu_memory_creep", gpus)):
        creeping = [
            (left_s, name, memory, memory.climb)
            for name, memory, stay in pools
            if (left_s := _seconds_left(memory, stay)) is not None and memory and memory.climb
        ]
        if not creeping:
            continue
        left_s, name, memory, climb = min(creeping, key=lambda pool: pool[0])
        yield Finding(
            code=code,
            severity="critical" if left_s < _URGENT_S else "warning",
            message=f"{name} grows by {size(climb.per_s * 60)} a minute. At "
            f"{size(memory.last_bytes)} of {size(memory.limit_bytes)}, that leaves about "
            f"{duration(left_s)}.",
            action="Look for something kept from every step, such as a list of losses or "
            "outputs that are not detached.",
            evidence=known(
                growth_bytes_per_s=climb.per_s,
                used_bytes=round(memory.last_bytes),
                limit_bytes=memory.limit_bytes,
                time_left_s=left_s,
            ),
        )


def slow_checkpoints(history: History) -> Iterator[Finding]:
    seconds: dict[int, float] = {}
    counts: Counter[int] = Counter()
    for stay in (stay for ranks in history.judged for stay in ranks):
        seconds[stay.rank] = seconds.get(stay.rank, 0.0) + stay.steps.checkpoint_s
        counts[stay.rank] += stay.steps.checkpoints
    if (longest := max(seconds.values(), default=0.0)) < _CHECKPOINTS_S:
        return
    # Ranks that wait at a barrier time the same checkpoint; the lowest is the one that writes.
    rank = min(rank for rank, spent in seconds.items() if spent >= longest * 0.8)
    own = [stay for ranks in history.judged for stay in ranks if stay.rank == rank]
    share = seconds[rank] / max(sum(s.wall_s - s.steps.startup_s for s in own), seconds[rank])
    each_s = seconds[rank] / counts[rank]
    if share >= _CHECKPOINT_FRAC and each_s >= _SLOW_CHECKPOINT_S:
        where = f" on rank {rank}" if world_size(history.main) > 1 else ""
        yield Finding(
            code="slow_checkpoints",
            message=f"Checkpoints{where} take {percent(share)} of the time: {counts[rank]} of "
            f"them, {duration(each_s)} each.",
            action="Save less often, to a faster disk, or in the background with "
            "`AsyncCheckpointIO`.",
            evidence={
                "rank": rank,
                "checkpoints": counts[rank],
                "checkpoint_s": each_s,
                "checkpoint_frac": share,
            },
        )


def dropped_by_sink(history: History) -> Counter[str]:
    dropped: Counter[str] = Counter()
    for stay in history.stays:
        dropped.update(stay.dropped)
    return dropped


def _lost_events(history: History) -> Iterator[Finding]:
    if dropped := +dropped_by_sink(history):
        worst = dropped.most_common(3)
        sinks = ", ".join(f"{count:,} by {one_line(sink, 40)}" for sink, count in worst)
        yield Finding(
            code="lost_events",
            message=f"Events were dropped: {sinks}.",
            action="Check that sink's disk or server, or raise its `buffer.max_events`.",
            evidence={"dropped_events": dropped.total(), "sink": worst[0][0]},
        )
