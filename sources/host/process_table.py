"""What the operating system says about processes: from /proc on Linux, else from psutil.

psutil would read every process on the machine to find one's children, and cannot be pointed at
another /proc without changing it for the whole program.
"""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil


class Counter(NamedTuple):
    """One process's count of something that only grows."""

    own: float
    inherited: float  # Linux adds a child's total here when its parent collects its exit status


class Usage(NamedTuple):
    """What one process uses."""

    started: float  # tells a process from a later one with its id
    cpu_s: Counter
    read_bytes: Counter | None
    heap_bytes: int | None  # resident memory that no file backs: cheap, but blind to sharing


class MachineMemory(NamedTuple):
    """The whole machine's memory."""

    total: int | None
    used: int | None


class ProcessTable(Protocol):
    """The system's processes. A method gives None for one that is gone, or may not be read."""

    pid: int

    def child_finder(self) -> Callable[[int], list[int]]: ...
    def usage(self, pid: int) -> Usage | None: ...
    def memory_share(self, pid: int) -> int | None: ...
    def variable(self, pid: int, name: str) -> str | None: ...
    def cpus_allowed(self) -> int | None: ...
    def machine_memory(self) -> MachineMemory: ...


def process_table(root: Path) -> ProcessTable:
    return ProcTable(root) if (root / "proc/self/statm").exists() else PsutilTable()


class ProcTable:
    """The process table as Linux's /proc has it."""

    def __init__(self, root: Path) -> None:
        self._proc = str(root / "proc")
        self._tick_s = 1 / os.sysconf("SC_CLK_TCK")
        self._page_bytes = os.sysconf("SC_PAGE_SIZE")
        self.pid = int(os.readlink(f"{self._proc}/self"))
        self._lists_children = os.path.exists(f"{self._proc}/self/task/{self.pid}/children")

    def child_finder(self) -> Callable[[int], list[int]]:
        if self._lists_children:
            return self._children
        children = defaultdict(list)
        for name in os.listdir(self._proc):
            if name.isdecimal() and (stat := self._stat(int(name))):
                children[int(stat[1])].append(int(name))
        return children.__getitem__

    def usage(self, pid: int) -> Usage | None:
        stat = self._stat(pid)
        if not stat:
            return None
        user, system, child_user, child_system = map(int, stat[11:15])
        cpu_s = Counter((user + system) * self._tick_s, (child_user + child_system) * self._tick_s)
        read = _value(self._read(f"{pid}/io"), b"read_bytes:")
        pages = self._read(f"{pid}/statm").split()
        return Usage(
            started=int(stat[19]),
            cpu_s=cpu_s,
            read_bytes=None if read is None else Counter(0, read),  # one figure holds both
            heap_bytes=(int(pages[1]) - int(pages[2])) * self._page_bytes if pages else None,
        )

    def memory_share(self, pid: int) -> int | None:
        """PSS: each page divided among the processes that map it. The kernel walks every page."""
        # Kernels before 4.14 have only the long form.
        text = self._read(f"{pid}/smaps_rollup") or self._read(f"{pid}/smaps")
        if not text:
            ended = self._read(f"{pid}/statm").split()[:1] in ([], [b"0"])
            return 0 if ended else None
        return sum(int(part.split(None, 1)[0]) for part in text.split(b"\nPss:")[1:]) * 1024

    def variable(self, pid: int, name: str) -> str | None:
        _, found, rest = (b"\0" + self._read(f"{pid}/environ")).partition(f"\0{name}=".encode())
        return os.fsdecode(rest.partition(b"\0")[0]) if found else None

    def cpus_allowed(self) -> int | None:
        _, found, rest = self._read("self/status").partition(b"\nCpus_allowed_list:")
        if not found:
            return os.cpu_count()
        spans = (span.split(b"-") for span in rest.split(None, 1)[0].split(b","))
        return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)

    def machine_memory(self) -> MachineMemory:
        text = self._read("meminfo")
        total, available = _value(text, b"MemTotal:"), _value(text, b"MemAvailable:")
        if total is None:
            return MachineMemory(None, None)
        return MachineMemory(total << 10, None if available is None else (total - available) << 10)

    def _children(self, pid: int) -> list[int]:
        try:
            threads = os.listdir(f"{self._proc}/{pid}/task")
        except OSError:
            return []
        lists = (self._read(f"{pid}/task/{thread}/children") for thread in threads)
        return [int(child) for children in lists for child in children.split()]

    def _stat(self, pid: int) -> list[bytes]:
        """From the third field on: the name before it may hold spaces and brackets."""
        return self._read(f"{pid}/stat").rpartition(b")")[2].split()

    def _read(self, name: str) -> bytes:
        try:
            file = os.open(f"{self._proc}/{name}", os.O_RDONLY)
            try:
                parts = []
                while part := os.read(file, 8192):
                    parts.append(part)
                return b"".join(parts)
            finally:
                os.close(file)
        except OSError:
            return b""


def _value(text: bytes, label: bytes) -> int | None:
    _, found, rest = text.partition(label)
    return int(rest.split(None, 1)[0]) if found else None


class PsutilTable:
    """The process table as psutil has it."""

    def __init__(self) -> None:
        self.pid = os.getpid()

    def child_finder(self) -> Callable[[int], list[int]]:
        children = defaultdict(list)
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                children[process.ppid()].append(process.pid)
        return children.__getitem__

    def usage(self, pid: int) -> Usage | None:
        try:
            process = psutil.Process(pid)
            with process.oneshot():
                times = process.cpu_times()
                inherited = times.children_user + times.children_system
                return Usage(
                    started=process.create_time(),
                    cpu_s=Counter(times.user + times.system, inherited),
                    read_bytes=_read_bytes(process),
                    heap_bytes=process.memory_info().rss,
                )
        except psutil.Error:
            return None

    def memory_share(self, pid: int) -> int | None:
        """With no PSS, shared pages are counted with this process, and not again with others."""
        try:
            process = psutil.Process(pid)
            if pid != self.pid:
                with contextlib.suppress(psutil.AccessDenied):  # macOS, without root
                    return int(process.memory_full_info().uss)
            return int(process.memory_info().rss)
        except psutil.NoSuchProcess:
            return 0
        except psutil.Error:
            return None

    def variable(self, pid: int, name: str) -> str | None:
        try:
            return psutil.Process(pid).environ().get(name)
        except (psutil.Error, OSError):
            return None

    def cpus_allowed(self) -> int | None:
        affinity = getattr(psutil.Process(), "cpu_affinity", None)  # not on macOS
        return len(affinity()) if affinity else os.cpu_count()

    def machine_memory(self) -> MachineMemory:
        memory = psutil.virtual_memory()
        return MachineMemory(memory.total, memory.total - memory.available)


def _read_bytes(process: psutil.Process) -> Counter | None:
    io_counters = getattr(process, "io_counters", None)  # not on macOS
    with contextlib.suppress(psutil.AccessDenied):
        return Counter(io_counters().read_bytes, 0) if io_counters else None
    return None
