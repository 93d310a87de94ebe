"""Work that waits for the GPU to pass a marker, without ever making the host wait for it."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

_MOST_WAITING = 512
_DRAIN_S = 3.0


def capturing_graph() -> bool:
    """While a CUDA graph is captured, markers may be neither recorded nor queried."""
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


class GpuQueue:
    """A queue of callbacks, run in order by its callers: our own threads could break a capture."""

    def __init__(self) -> None:
        self.waiting: deque[tuple[Any, Callable[[bool], None]]] = deque()
        self._lock = threading.RLock()

    def add(self, marker: Any, callback: Callable[[bool], None]) -> None:
        """`callback` is told whether the GPU passed `marker`. None only keeps its place in line."""
        self.waiting.append((marker, callback))
        self.poll()
        self._give_up(_MOST_WAITING)

    def poll(self) -> None:
        if not self.waiting or capturing_graph():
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

    def drain(self) -> None:
        """For `flush` and `close`, which may wait a little."""
        deadline = time.monotonic() + _DRAIN_S
        self.poll()
        while self.waiting and time.monotonic() < deadline and not capturing_graph():
            time.sleep(0.001)
            self.poll()

    def close(self) -> None:
        try:
            self.drain()
        finally:
            self._give_up(0)

    def _give_up(self, keep: int) -> None:
        with self._lock:
            while len(self.waiting) > keep:
                marker, callback = self.waiting.popleft()
                callback(marker is None)
