"""Times garbage collections without running any Python inside them."""

import contextlib
import gc
from collections import deque
from functools import partial
from itertools import repeat
from time import perf_counter

_MOST_MARKS = 1 << 14
_SHORTEST_S = 1e-4  # a shorter one counts as part of the code that allocated


class GcLog:
    """The collections since it was last asked. They stop all threads, whichever runs them.

    Python runs a pending signal handler in the first Python code after a collection, and ignores
    what a gc callback raises. A callback written in Python would therefore swallow a Ctrl-C that
    came during a collection, so this one is put together from built-in functions alone.
    """

    def __init__(self) -> None:
        self.marks: deque[tuple[str, float]] = deque(maxlen=_MOST_MARKS)
        self._began: float | None = None

        def marking(phase: str) -> property:
            readings = zip(repeat(phase), iter(perf_counter, None), strict=False)
            return property(partial(next, map(self.marks.append, readings)))

        # The collector calls `callback(phase, info)`, which reads the property named `phase`.
        phases = type("Phases", (), {"start": marking("start"), "stop": marking("stop")})
        self._callback = partial(getattr, phases())
        gc.callbacks.append(self._callback)

    def take(self) -> list[float]:
        """The length of each collection that has ended since the last call."""
        pauses = []
        while self.marks:
            phase, at = self.marks.popleft()
            if phase == "stop" and self._began is not None and at - self._began >= _SHORTEST_S:
                pauses.append(at - self._began)
            self._began = at if phase == "start" else None
        return pauses

    def close(self) -> None:
        with contextlib.suppress(ValueError):  # the script may have cleared the list
            gc.callbacks.remove(self._callback)
