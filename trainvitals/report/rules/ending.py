"""Whether a run still goes on, and if it died, of what."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from trainvitals.pipeline.events import RunEvent
from trainvitals.pipeline.rundir.dumps import Dump
from trainvitals.pipeline.rundir.slurm import STOP_FINDING, STOP_REASONS
from trainvitals.report.aggregate.hardware import Memory, gpu_memory, launches_around, nodes_of
from trainvitals.report.aggregate.history import History, ProcessAttempt
from trainvitals.report.results import Cause, Certainty, PostMortem
from trainvitals.report.rules.hangs import (
    Hang,
    dump_of,
    find_hang,
    first_position,
    last_stall,
    spelled,
)
from trainvitals.report.units import duration, one_line, percent, size

_PEER_ERROR = re.compile(
    r"DistBackendError|DistNetworkError|DistStoreError|NCCL (error|communicator)|gloo/transport"
    r"|Connection (closed|reset) by (remote )?peer",
    re.IGNORECASE,
)
_HOST_OOM = re.compile(
    r"^\w*(?<!OutOf)MemoryError|DefaultCPUAllocator|Cannot allocate memory|HOST_ALLOCATION_FAILED"
)
_CUDA_OOM = re.compile(
    r"OutOfMemoryError|(?i:\b(cuda|hip|mps|xpu|nccl)\b.{0,30}out of memory)|_ALLOC(ATION)?_FAILED"
    r"|Failed to CUDA c?alloc|(cuda|hip)Error(MemoryAllocation|OutOfMemory)|OUT_OF_DEVICE_MEMORY"
    r"|CUDA_ERROR_OUT_OF_MEMORY|MPS.{0,40}Insufficient Memory"
)
_KILLED_WORKER = re.compile(r"DataLoader worker .*(Killed|exited unexpectedly)")
_BEFORE_DEADLINE_S = 120.0
_WARNING_S = 1800.0  # `sbatch --signal` warns at the time asked for, or up to a minute sooner
_STOPPING_S = 45.0  # Slurm gives a job 30 s to end, and the nodes' clocks differ
_AFTER_DEADLINE_S = 600.0
_LIKELY_FULL_FRAC = 0.95
_POSSIBLY_FULL_FRAC = 0.85
_UNFLUSHED_S = 2.0  # a rank that is killed loses its last events
MOST_RANKS = 1_000_000

Diagnosis = tuple[Cause, Certainty | None, str]

_ACTIONS: dict[Cause, str] = {
    "exception": "See the job's output for the traceback.",
    "cuda_out_of_memory": "Lower the batch size, and accumulate gradients to make up for it.",
    "host_out_of_memory": "Request more memory, or use fewer loader workers.",
    "time_limit": "Request more time, or resume from the last checkpoint.",
    "signal": "If nobody stopped it on purpose, ask the scheduler why, as with `sacct -j JOB`.",
    "hang": "Start at that line. The `stalled` finding has the stacks, in `--json` and `--html`.",
    "unknown": "Look in the job's output and the scheduler's log, as with `sacct -j JOB`.",
}
_CRASH_ACTION = "The fault is in native code that this line calls. `stacks_*.txt` has every stack."


class Ending:
    """One attempt's ending, as its ranks and the launchers around them saw it."""

    def __init__(
        self,
        ranks: Sequence[ProcessAttempt],
        launches: Sequence[ProcessAttempt],
        *,
        starting: bool = False,
        step: int | None = None,
    ) -> None:
        """`starting`: a live process has recorded nothing yet. `step` is the run's last."""
        self.ranks, self.launches = list(ranks), list(launches)
        self._last_step = step
        processes = self.ranks + self.launches
        self.hang = find_hang(self.ranks, self._last_alive)
        self.stop_reason = next(filter(None, map(_stop_reason, processes)), None)
        statuses = {process.status for process in processes}
        if "running" in statuses or starting:
            self.status = "running"
        elif self.stop_reason and not self._died_before_the_stop():
            self.status = "killed"  # however the script then chose to exit
        elif culprit := self._culprit():
            self.status, self.stop_reason = culprit.status, None
        else:
            self.status = "completed" if statuses else "killed"

    @classmethod
    def of_run(cls, history: History) -> "Ending":
        ranks = history.last
        newest = sorted(history.launches, key=lambda process: process.began)[-1:]
        # A command may be run again, and fail before any rank has started.
        if newest and all(newest[0].began > process.latest for process in ranks):
            ranks = []
        starting = any(folder.live and not folder.processes for folder in history.folders)
        launches = launches_around(history, ranks or newest)
        return cls(ranks, launches, starting=starting, step=last_step(history))

    def _launchers_of(self, process: ProcessAttempt) -> list[ProcessAttempt]:
        """Its own, where each of Slurm's tasks has one, and otherwise those on its host."""
        on_host = self._launches_by_host.get(process.host, [])
        return [launch for launch in on_host if _task(launch) == _task(process)] or on_host

    @cached_property
    def _launches_by_host(self) -> dict[str | None, list[ProcessAttempt]]:
        by_host = defaultdict(list)
        for launch in self.launches:
            by_host[launch.host].append(launch)
        return by_host

    def _last_alive(self, process: ProcessAttempt) -> float:
        """A process whose interpreter lock is held records nothing, but its launcher does."""
        witnesses = [] if process.end else self._launchers_of(process)
        return max(witness.latest for witness in (process, *witnesses))

    def _died_before_the_stop(self) -> bool:
        """Whether a rank had gone already, so that Slurm stopped only those that waited for it."""
        stopped = self._stopped()
        if self.hang or not stopped:
            return False
        last = max(process.latest for process in self.ranks + self.launches)
        return self._last_alive(stopped[0]) < last - _STOPPING_S

    def _stopped(self) -> list[ProcessAttempt]:
        """Ranks that did not end cleanly, those most likely to have set it off first."""
        stopped = [process for process in self.ranks if process.status in ("failed", "killed")]
        return sorted(
            stopped, key=lambda process: (self._blame(process), _progress(process), process.rank)
        )

    def _blame(self, process: ProcessAttempt) -> int:
        """When one rank dies, the rest are stopped by their launcher or fail in a collective."""
        if process.end is not None:
            if process.status == "killed":
                return 2
            return 3 if _PEER_ERROR.search(_error(process.end)) else 0
        if (dump := dump_of(process)) and dump.signal:
            # A communication library aborts from a thread of its own when a peer has gone.
            return 3 if dump.in_native_thread and dump.signal == "SIGABRT" else 0
        own = [launch.end.signal for launch in self._launchers_of(process) if launch.end]
        return 2 if own == ["SIGTERM"] or last_stall(process) else 1

    def _culprit(self) -> ProcessAttempt | None:
        stopped = self._stopped()
        launches = [process for process in self.launches if process.status != "completed"]
        launch = next((process for process in launches if process.end), None)
        if stopped and (stopped[0].end or launch is None or launch.status == "failed"):
            return stopped[0]
        return next(iter(stopped + launches), None) if launch is None or stopped else launch

    def first_stopped(self) -> ProcessAttempt | None:
        """The rank that stopped before the others, if one clearly did."""
        stopped = self._stopped()
        if len(self.ranks) < 2 or not stopped or self.stop_reason or self._hung():
            return None
        first = stopped[0]
        alike = [process for process in stopped if self._blame(process) == self._blame(first)]
        if len(alike) < len(self.ranks):
            return first
        behind = max(map(_progress, alike))[0] - _progress(first)[0]
        step_s = first.steps.lately().step_s or 0.0
        return first if behind > 0 and (first.end or (behind - 1) * step_s > _UNFLUSHED_S) else None

    def _hung(self) -> Hang | None:
        """The hang, unless a rank then died of something of its own."""
        own = any(_error(p.end) and self._blame(p) == 0 for p in self.ranks)
        starved = any(launch.end and launch.end.oom_killed for launch in self.launches)
        return None if starved or (own and not self.stop_reason) else self.hang

    def post_mortem(self) -> PostMortem | None:
        culprit = self._culprit() or next(iter(self.ranks + self.launches), None)
        if self.status in ("running", "completed") or culprit is None:
            return None
        beside = [
            process for process in self.launches if process.host == culprit.host
        ] or self.launches
        memory = _host_memory(culprit, self.ranks) or (
            _host_memory(beside[0], beside) if beside else None
        )
        first = self.first_stopped()
        rank = first.rank if first else None
        stop = STOP_REASONS.get(self.stop_reason or "")
        diagnosis: Diagnosis
        if hang := self._hung():
            rank, then = hang.rank, stop or "It never went on."
            diagnosis = "hang", "likely", f"Training hung. {hang.sentence()} {then}"
        elif stop:
            diagnosis = (
                "time_limit" if self.stop_reason == "timed_out" else "signal",
                "certain",
                stop,
            )
        else:
            witnesses = [*self._launchers_of(culprit), *beside]
            diagnosis = _diagnose(culprit, witnesses, memory)
        cause, certainty, message = diagnosis
        action = _ACTIONS[cause]
        if cause == "signal" and (stop or ((dump := dump_of(culprit)) and dump.signal)):
            action = "Resume from the last checkpoint." if stop else _CRASH_ACTION
        gpus = [
            pool
            for process in (culprit, *beside)
            for readings in process.gpus.values()
            if (pool := gpu_memory(process, readings))
        ]
        fullest = max(gpus, key=lambda pool: pool.full_frac, default=None)
        growing = {"cuda_out_of_memory": fullest, "host_out_of_memory": memory}.get(cause)
        return PostMortem(
            cause=cause,
            certainty=certainty,
            message=f"Rank {first.rank}: {message}" if first else message,
            action="Memory had been climbing: look for something kept from every step."
            if growing and growing.climb
            else action,
            last_step=self._last_step if culprit.last_step is None else culprit.last_step,
            first_stopped_rank=rank,
            host_memory=memory.trend() if memory else None,
            gpu_memory=fullest.trend() if fullest else None,
        )


def last_step(history: History) -> int | None:
    for ranks in (history.main, *reversed(history.attempts)):
        if steps := [process.last_step for process in ranks if process.last_step is not None]:
            return max(steps)
    return None


def _error(end: RunEvent | None) -> str:
    return ": ".join(filter(None, (end.error_type, end.error))) if end else ""


def _task(process: ProcessAttempt) -> str | None:
    return record.slurm.get("task") if (record := process.record) else None


def _stop_reason(process: ProcessAttempt) -> str | None:
    """Why Slurm stopped it, as its launcher learned then or the reader has just now."""
    if (event := process.findings.get((None, STOP_FINDING))) is not None:
        reason = event.evidence.get("reason")
        return str(reason) if reason in STOP_REASONS else None
    return process.folder.job_stopped if process.attempt == max(process.folder.processes) else None


def _progress(process: ProcessAttempt) -> tuple[int, int]:
    """By step, since the nodes' clocks differ."""
    last = process.steps.last
    return (last.step, last.batch or 0) if last else (-1, 0)


def _host_memory(process: ProcessAttempt, processes: Sequence[ProcessAttempt]) -> Memory | None:
    return next((node.memory() for node in nodes_of(processes) if process in node.processes), None)


def _diagnose(
    process: ProcessAttempt, launches: Sequence[ProcessAttempt], memory: Memory | None
) -> Diagnosis:
    witnesses = [process, *launches]
    ends = [witness.end for witness in witnesses if witness.end]
    kernel_killed = any(end.oom_killed for end in ends)
    kills = kernel_killed or any(witness.host_readings.oom_kills for witness in witnesses)
    full_frac = memory.full_frac if memory else 0.0
    if error := _error(process.end):
        return _diagnose_error(error, short_of_memory=kills or full_frac >= _POSSIBLY_FULL_FRAC)
    signal = next((end.signal for end in ends if end.signal), None)
    exit_code = next((end.exit_code for end in ends if end.exit_code), None)
    if kernel_killed:
        return "host_out_of_memory", "certain", "The kernel killed it for lack of host memory."
    if (dump := dump_of(process)) and dump.signal:
        return "signal", "certain", _crash(dump)
    if process.end and process.status == "failed" and not signal:
        status = "an error" if exit_code is None else f"status {exit_code}"
        return "exception", "possible", f"It exited with {status}; no exception was recorded."
    how = f"It was stopped by {one_line(signal, 20)}" if signal else "It stopped abruptly"
    if signal in (None, "SIGKILL") and memory and full_frac >= _LIKELY_FULL_FRAC:
        return "host_out_of_memory", "likely", _nearly_full(how, memory, "probably")
    deadline = next((w.start.deadline for w in witnesses if w.start and w.start.deadline), None)
    early_s = deadline - process.latest if deadline else None
    window_s = _WARNING_S if signal in ("SIGUSR1", "SIGUSR2") else _BEFORE_DEADLINE_S
    timed_out = early_s is not None and -_AFTER_DEADLINE_S <= early_s <= window_s
    if timed_out and signal in (None, "SIGTERM", "SIGKILL", "SIGUSR1", "SIGUSR2", "SIGXCPU"):
        gap = duration(abs(early_s or 0.0))
        return "time_limit", "likely", f"{how} within {gap} of its time limit, probably for that."
    if signal in (None, "SIGKILL") and memory and (kills or full_frac >= _POSSIBLY_FULL_FRAC):
        return "host_out_of_memory", "possible", _nearly_full(how, memory, "possibly")
    if signal:
        return "signal", "certain", f"{how}{' (Ctrl-C)' * (signal == 'SIGINT')}."
    if process.end:
        return "signal", "likely", "It was told to stop, by a signal that was not recorded."
    status = "" if exit_code is None else f" The command exited with status {exit_code}."
    return "unknown", None, f"{how}, as after a kill, a crash or the loss of its node.{status}"


def _crash(dump: Dump) -> str:
    text = f"It crashed with {dump.signal}"
    if (position := first_position(dump.stacks)) is None:
        return f"{text}."
    thread = " on a native thread, while training was" * dump.in_native_thread
    return f"{text}{thread} in {spelled(position.frame)}."


def _nearly_full(how: str, memory: Memory, hedge: str) -> str:
    return (
        f"{how} with host memory at {percent(memory.full_frac)} of {size(memory.limit_bytes)}, "
        f"so it {hedge} ran out."
    )


def _diagnose_error(error: str, *, short_of_memory: bool) -> Diagnosis:
    quoted = one_line(error, 300)
    if _HOST_OOM.search(error):
        return "host_out_of_memory", "certain", f"It ran out of host memory: {quoted}"
    if _CUDA_OOM.search(error):
        return "cuda_out_of_memory", "certain", f"It ran out of GPU memory: {quoted}"
    if short_of_memory and _KILLED_WORKER.search(error):
        return "host_out_of_memory", "likely", f"Host memory probably ran out: {quoted}"
    return "exception", "certain", f"It raised {quoted}"
