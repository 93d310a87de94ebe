"""Follows one rank's processes, and adds up what they use as they come and go."""

import os
import time
from collections.abc import Mapping

from trainvitals.pipeline.rundir.launch import WITNESS_VARIABLE
from trainvitals.sources.host.process_table import Counter, ProcessTable, Usage

Identity = tuple[int, float]  # a process id and when that process started

_TRIES = 3
_EXACT_SHARE = 0.001  # of a core: the most that exact memory readings take in the long run
_EXACT_RESERVE_S = 0.1  # may be spent at once, so that new workers are measured promptly
_SOONEST_EXACT_S, _LATEST_EXACT_S = 60.0, 240.0
_CLOSE_FRAC = 0.01  # while the heaps foretell a reading this well, the next comes later


class ProcessTree:
    """This process and its descendants, less other ranks. A launcher leaves out its own two."""

    def __init__(self, table: ProcessTable, *, launcher: bool) -> None:
        self._table = table
        self._launcher = launcher
        self._left_out: set[int] = set()
        self._usages: dict[Identity, Usage] = {}
        self.members: dict[Identity, Usage] = {}
        # Running totals since the first look.
        self.cpu_s = 0.0
        self.read_bytes: int | None = None

    def look(self) -> bool:
        """Brings everything up to date. False if the totals had to skip this interval."""
        left_out = self._left_out
        before, after = self._usages, self._snapshot()
        self._usages = after
        self.members = {
            identity: usage
            for identity, usage in after.items()
            if not (self._launcher and identity[0] == self._table.pid)
        }
        if self.read_bytes is None and _reads(after):
            self.read_bytes = 0
        # A rank that has ended leaves its whole life's use on its parent's account.
        if not before or left_out - self._left_out:
            return False
        self.cpu_s += _growth(_cpu_times(before), _cpu_times(after))
        if self.read_bytes is not None:
            self.read_bytes += round(_growth(_reads(before), _reads(after)))
        return True

    def _snapshot(self) -> dict[Identity, Usage]:
        # A child collected between its parent's reading and its own would be in neither.
        for _ in range(_TRIES):
            usages = {pid: self._table.usage(pid) for pid in self._parents_first()}
            if None not in usages.values():
                break
        if self._launcher and (own := usages[self._table.pid]):
            usages[self._table.pid] = own._replace(cpu_s=own.cpu_s._replace(own=0))
        return {(pid, usage.started): usage for pid, usage in usages.items() if usage}

    def _parents_first(self) -> list[int]:
        children_of = self._table.child_finder()
        children = children_of(self._table.pid)
        self._left_out = set(filter(self._is_left_out, children))
        pids = [pid for pid in children if pid not in self._left_out]
        seen = {self._table.pid, *children}
        for pid in pids:  # grows as it goes
            new = [child for child in children_of(pid) if child not in seen]
            seen.update(new)
            pids += new
        return [self._table.pid, *pids]

    def _is_left_out(self, pid: int) -> bool:
        """Lightning's rank 0 starts the others, each with its own LOCAL_RANK."""
        if pid in self._left_out:  # its environment can no longer be read once it has ended
            return True
        if self._launcher:
            return self._table.variable(pid, WITNESS_VARIABLE) is not None
        local_rank = self._table.variable(pid, "LOCAL_RANK")
        return local_rank not in (None, "0", os.environ.get("LOCAL_RANK"))


def _cpu_times(usages: Mapping[Identity, Usage]) -> dict[Identity, Counter]:
    return {identity: usage.cpu_s for identity, usage in usages.items()}


def _reads(usages: Mapping[Identity, Usage]) -> dict[Identity, Counter]:
    return {identity: usage.read_bytes for identity, usage in usages.items() if usage.read_bytes}


def _growth(before: Mapping[Identity, Counter], after: Mapping[Identity, Counter]) -> float:
    """What was used in between, also by processes that began or ended in between."""
    own = inherited = 0.0
    for identity, counter in after.items():
        earlier = before.get(identity, Counter(0, 0))
        own += counter.own - earlier.own
        inherited += counter.inherited - earlier.inherited
    already_counted = sum(sum(before[identity]) for identity in before.keys() - after.keys())
    return max(own, 0) + max(inherited - already_counted, 0)


class TreeMemory:
    """Memory with shared pages counted once, at a bounded cost.

    An exact reading takes time in proportion to the memory, so it is rationed. Until the next, the
    same processes' figure moves with their heaps. Other processes have no figure.
    """

    def __init__(self, table: ProcessTable) -> None:
        self._table = table
        self._cpu_clock = time.thread_time
        self._allowance_s = _EXACT_RESERVE_S
        self._looked_at: float | None = None
        self._exact_at = 0.0
        self._exact_every_s = _SOONEST_EXACT_S
        self._exact_members: set[Identity] = set()
        self._beyond_heaps_bytes: int | None = None

    def used_bytes(self, members: Mapping[Identity, Usage], now: float) -> int | None:
        if self._looked_at is not None:
            earned_s = (now - self._looked_at) * _EXACT_SHARE
            self._allowance_s = min(self._allowance_s + earned_s, _EXACT_RESERVE_S)
        self._looked_at = now
        if not members:
            return None
        heap_bytes = _total([usage.heap_bytes for usage in members.values()])
        same = members.keys() == self._exact_members
        moved = None
        if same and self._beyond_heaps_bytes is not None and heap_bytes is not None:
            moved = max(heap_bytes + self._beyond_heaps_bytes, 0) or None
        if self._allowance_s <= 0 or (same and now - self._exact_at < self._exact_every_s):
            return moved

        started = self._cpu_clock()
        exact_bytes = _total([self._table.memory_share(pid) for pid, _ in members])
        self._allowance_s -= self._cpu_clock() - started
        self._exact_at, self._exact_members = now, set(members)
        foretold = moved and exact_bytes and abs(moved - exact_bytes) <= _CLOSE_FRAC * exact_bytes
        self._exact_every_s = _LATEST_EXACT_S if foretold else _SOONEST_EXACT_S
        self._beyond_heaps_bytes = None
        if exact_bytes is not None and heap_bytes is not None:
            self._beyond_heaps_bytes = exact_bytes - heap_bytes
        return exact_bytes or None  # zero: all have ended


def _total(sizes: list[int | None]) -> int | None:
    known = [size for size in sizes if size is not None]
    return sum(known) if len(known) == len(sizes) else None
