"""Work that waits for the GPU to pass a marker, without ever making the host wait for it."""

import ctypes
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

_MOST_WAITING = 512
_DRAIN_S = 3.0

# Destroying a CUDA event aborts a forked process, such as a loader's worker. So whatever holds one
# is listed here, out of the garbage collector's reach, until it has let go of them all.
holding_markers: set[object] = set()

if hasattr(os, "register_at_fork"):  # a child that exits normally would empty the set
    os.register_at_fork(
        after_in_child=lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(holding_markers))
    )


class _KnowsTrainingThread(Protocol):
    @property
    def thread_id(self) -> int | None: ...


def capturing_graph() -> bool:
    """While a CUDA graph is captured, markers may be neither recorded nor queried."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return bool(cuda and cuda.is_initialized() and cuda.is_current_stream_capturing())


class PendingCopy:
    """A tensor whose copy to the host is queued on its device."""

    def __init__(self, tensor: Any) -> None:
        torch = sys.modules["torch"]
        if capturing_graph():
            raise ValueError("it has no value while a CUDA graph is being captured")
        self.copy = tensor.detach().to("cpu", non_blocking=True)
        if tensor.device.type == "cuda":
            self.marker = torch.cuda.Event()
            self.marker.record(torch.cuda.current_stream(tensor.device))
        else:
            self.marker = torch.Event(tensor.device)
            self.marker.record()


class GpuQueue:
    """A queue of callbacks, which the training thread runs in order as the GPU catches up.

    Other threads may add to it, but never query a marker: that could break a graph capture, which
    only the training thread can see. Until a batch has begun, any caller counts as that thread.
    """

    def __init__(self, run: _KnowsTrainingThread | None = None) -> None:
        self.waiting: deque[tuple[Any, Callable[[bool], None]]] = deque()
        self._run = run
        self._lock = threading.RLock()

    def on_training_thread(self) -> bool:
        return self._run is None or self._run.thread_id in (threading.get_ident(), None)

    def add(self, marker: Any, callback: Callable[[bool], None]) -> None:
        """`callback` is told whether the GPU passed `marker`. None only keeps its place in line."""
        with self._lock:
            holding_markers.add(self)
            self.waiting.append((marker, callback))
            self.poll()
            if len(self.waiting) > _MOST_WAITING:
                self._give_up(_MOST_WAITING)

    def poll(self) -> None:
        if self.waiting and self.on_training_thread():
            self._run_passed()

    def drain(self) -> None:
        """For `flush`, which may wait a little."""
        if self.on_training_thread():
            self._wait()

    def close(self) -> None:
        """Training is over, so whichever thread closes the run may collect what is left."""
        try:
            self._wait()
        finally:
            self._give_up(0)
            holding_markers.discard(self)

    def _run_passed(self) -> None:
        if capturing_graph():
            return
        with self._lock:
            while self.waiting:
                marker, callback = self.waiting[0]
                try:
                    if marker is not None and not marker.query():
                        return
                    passed = True
                except Exception:  # a CUDA error, which the user's next call will raise too
                    passed = False
                self.waiting.popleft()
                callback(passed)

    def _wait(self) -> None:
        deadline = time.monotonic() + _DRAIN_S
        while self.waiting and not capturing_graph():
            self._run_passed()
            if not self.waiting or time.monotonic() >= deadline:
                return
            time.sleep(0.001)

    def _give_up(self, keep: int) -> None:
        with self._lock:
            while len(self.waiting) > keep:
                marker, callback = self.waiting.popleft()
                callback(marker is None)
