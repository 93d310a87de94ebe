"""How an attempt ended."""

import signal

from trainvitals.pipeline.events import RunEvent
from trainvitals.pipeline.faults import describe


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def ending_of_exit_code(code: int) -> RunEvent:
    """Shells, and handlers that follow them, report a signal as 128 plus its number."""
    if code < 0:
        return RunEvent(phase="end", status="killed", signal=signal_name(-code))
    if code - 128 in set(signal.Signals):
        return RunEvent(
            phase="end", status="killed", signal=signal_name(code - 128), exit_code=code
        )
    return RunEvent(phase="end", status="failed" if code else "completed", exit_code=code)


def ending_of(error: BaseException | None) -> RunEvent:
    if error is None:
        return RunEvent(phase="end", status="completed")
    name = type(error).__name__
    if isinstance(error, KeyboardInterrupt):
        return RunEvent(phase="end", status="killed", signal="SIGINT")
    if name == "SIGTERMException":  # Lightning's, which exits with status 0
        return RunEvent(phase="end", status="killed", signal="SIGTERM")
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return ending_of_exit_code(int(error.code or 0) % 256)
    text = describe(error).removeprefix(name).removeprefix(": ")
    return RunEvent(phase="end", status="failed", error_type=name, error=text or None)
