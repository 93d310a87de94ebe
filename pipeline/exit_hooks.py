"""Closes whatever is still open when the process exits, and disowns it in a forked child."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable
from typing import Protocol


class Recording(Protocol):
    """Anything that must be closed at exit."""

    def close(self, error: BaseException | None) -> None: ...
    def disown(self) -> None: ...


_open: dict[Recording, None] = {}
_inherited: list[Recording] = []  # kept alive, so that no finaliser touches the parent's files
_finalised_in: set[int] = set()


def remember(recording: Recording) -> None:
    _open[recording] = None
    # A forked multiprocessing child skips atexit, but runs that module's finalisers.
    util = sys.modules.get("multiprocessing.util")
    if util is not None and os.getpid() not in _finalised_in:
        _finalised_in.add(os.getpid())
        util.Finalize(None, _close_all, exitpriority=0)


def forget(recording: Recording) -> None:
    _open.pop(recording, None)


def despite_interrupts(*steps: Callable[[], object], hurry: Callable[[], object]) -> None:
    """Runs every step, and only then raises a Ctrl-C or a signal handler's exception.

    The step that is first interrupted runs again, so each must be safe to repeat. A second
    interruption calls `hurry`, and ends its step.
    """
    interruption: BaseException | None = None
    remaining = list(steps)
    while remaining:
        try:
            remaining[0]()
        except BaseException as error:
            if interruption is None:
                interruption = error
                continue
            hurry()
        del remaining[0]
    if interruption is not None:
        raise interruption


def _close_all() -> None:
    error = sys.exc_info()[1] or (None if is_interactive() else getattr(sys, "last_value", None))
    for recording in reversed(list(_open)):
        with contextlib.suppress(BaseException):  # a Ctrl-C must not cost the others their tails
            recording.close(error)
    if type(error) is KeyboardInterrupt and _ended_the_program(error):
        _die_of_interrupt_again()


def _ended_the_program(error: BaseException) -> bool:
    outermost = error.__traceback__
    unhandled = error is getattr(sys, "last_value", None)
    return unhandled and outermost is not None and outermost.tb_frame.f_back is None


def _die_of_interrupt_again() -> None:
    """After an unhandled Ctrl-C, Python ends by SIGINT, which also stops the calling shell script.

    It goes by how the last `exec` of a string ended, and importing a dataclass runs one.
    """
    with contextlib.suppress(KeyboardInterrupt):
        exec("raise KeyboardInterrupt")


def is_interactive() -> bool:
    """In a prompt or a notebook, the last exception and the process's age are not the run's."""
    ipython = sys.modules.get("IPython")
    return hasattr(sys, "ps1") or (ipython is not None and ipython.get_ipython() is not None)


def _disown_all() -> None:
    _inherited.extend(_open)
    for recording in _open:
        recording.disown()
    _open.clear()


atexit.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
