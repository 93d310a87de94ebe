"""Polls the CPU, memory and disk use of this job, rather than of the machine."""

import os
import time
from pathlib import Path
from typing import NamedTuple

from trainvitals.pipeline.events import HostEvent
from trainvitals.pipeline.plugins import Run, Source
from trainvitals.sources.host.cgroup import ControlGroup, MemoryLimit, charged_bytes
from trainvitals.sources.host.process_table import process_table
from trainvitals.sources.host.process_tree import ProcessTree, TreeMemory

_LIMITS_S = 30.0  # between readings of the limits, which seldom change
_SHORTEST_RATE_S = 0.2  # CPU time comes in ticks of 10 ms


class _Totals(NamedTuple):
    """The running totals at one poll."""

    at: float
    cpu_s: float
    read_bytes: int | None


class HostSource(Source):
    """CPUs, memory and disk reads of this rank and its loader workers, and the job's limits.

    root: the folder that holds `proc` and `sys`.
    """

    interval = 5.0
    uses_event_loop = False

    def __init__(self, root: str = "/") -> None:
        self._root = Path(root)
        self._clock = time.monotonic

    def open(self, run: Run) -> None:
        self._table = process_table(self._root)
        self._tree = ProcessTree(self._table, launcher=run.is_launcher)
        self._memory = TreeMemory(self._table)
        self._group = ControlGroup(self._root)
        self._first_oom_kills = self._group.oom_kills()
        self._earlier: _Totals | None = None
        self._read_limits()

    def poll(self) -> list[HostEvent]:
        if self._clock() - self._limits_at >= _LIMITS_S:
            self._read_limits()
        continuous = self._tree.look()
        now = self._clock()
        cpus_used, read_rate = self._rates(now, continuous)
        event = HostEvent(
            cpus_allowed=self._cpus_allowed,
            cpus_used=cpus_used,
            processes=len(self._tree.members),
            memory_used_bytes=self._memory.used_bytes(self._tree.members, now),
            memory_limit_bytes=self._memory_limit_bytes,
            memory_charged_bytes=self._charged_bytes(),
            disk_read_bytes=self._tree.read_bytes,
            disk_read_bytes_per_s=read_rate,
            oom_kills=self._new_oom_kills(),
        )
        return [event]

    def _read_limits(self) -> None:
        self._limits_at = self._clock()
        slurm_cpus = _slurm_number("SLURM_CPUS_ON_NODE")
        cpus = filter(None, (self._table.cpus_allowed(), self._group.cpu_quota(), slurm_cpus))
        self._cpus_allowed = min(map(float, cpus), default=None)

        machine = self._table.machine_memory().total
        group = self._group.memory_limit()
        slurm = _slurm_memory_bytes()
        self._group_limit: MemoryLimit | None = None
        self._machine_is_limit = False
        self._memory_limit_bytes: int | None
        if group is not None and machine is not None and group.bytes < machine:
            self._group_limit, self._memory_limit_bytes = group, group.bytes
        elif slurm is not None and (machine is None or slurm < machine):
            self._memory_limit_bytes = slurm  # which Slurm enforces by its own polling, if at all
        else:
            self._machine_is_limit, self._memory_limit_bytes = True, machine

    def _charged_bytes(self) -> int | None:
        if self._group_limit is not None:
            return charged_bytes(self._group_limit)
        return self._table.machine_memory().used if self._machine_is_limit else None

    def _rates(self, now: float, continuous: bool) -> tuple[float | None, float | None]:
        earlier, totals = self._earlier, _Totals(now, self._tree.cpu_s, self._tree.read_bytes)
        if earlier is None or not continuous:
            self._earlier = totals
            return None, None
        elapsed_s = now - earlier.at
        if elapsed_s < _SHORTEST_RATE_S:
            return None, None
        self._earlier = totals
        cpus_used = round((totals.cpu_s - earlier.cpu_s) / elapsed_s, 3)
        if totals.read_bytes is None or earlier.read_bytes is None:
            return cpus_used, None
        return cpus_used, round((totals.read_bytes - earlier.read_bytes) / elapsed_s, 1)

    def _new_oom_kills(self) -> int | None:
        if self._first_oom_kills is None or (kills := self._group.oom_kills()) is None:
            return None
        return kills - self._first_oom_kills


def _slurm_number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return (int(text) or None) if text.isdecimal() else None


def _slurm_memory_bytes() -> int | None:
    if (per_node := _slurm_number("SLURM_MEM_PER_NODE")) is not None:
        return per_node << 20
    per_cpu, cpus = _slurm_number("SLURM_MEM_PER_CPU"), _slurm_number("SLURM_CPUS_ON_NODE")
    return (per_cpu * cpus) << 20 if per_cpu and cpus else None
