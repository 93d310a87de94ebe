"""Lets a script's own agent take over from one that `trainvitals run` started for it."""

import contextlib
from collections.abc import Callable, Iterator

_stop_automatic: list[Callable[[], None]] = []
_automatic = False
_taken_over = False


def agent_starting() -> None:
    """Stops any automatic recording, so that the agent that is starting has the run to itself."""
    global _taken_over
    _taken_over = _taken_over or not _automatic
    while _stop_automatic:
        _stop_automatic.pop()()


def taken_over() -> bool:
    """Whether the script has started an agent of its own."""
    return _taken_over


@contextlib.contextmanager
def automatically(stop: Callable[[], None]) -> Iterator[None]:
    """A block whose agent is not the script's. `stop` is called when another agent starts."""
    global _automatic
    _automatic = True
    try:
        yield
    finally:
        _automatic = False
    _stop_automatic.append(stop)


def forget(stop: Callable[[], None]) -> None:
    """For an automatic agent that has closed by itself."""
    _stop_automatic[:] = [other for other in _stop_automatic if other is not stop]
