"""An idle process beside the command under `run`, which tells the launcher how a signal was sent.

A signal for the whole process group, or for every process of a job, reaches this process as well
as the command. One for the launcher alone does not. This file is run on its own, with every signal
blocked and with nothing but the standard library.
"""

import os
import select
import signal
import sys

_TICK_S = 2.0


def _watch(channel: int, command: int) -> None:
    """Answers each `NUMBER SECONDS` with whether that signal arrives in time."""
    unclaimed: set[int] = set()
    while True:
        if os.getpgid(command) != os.getpgrp():  # the launcher's group no longer includes it
            os.setpgid(0, 0)
        if select.select([channel], [], [], _TICK_S)[0]:
            if not (question := os.read(channel, 64)):
                return
            number, seconds = question.split()
            unclaimed.discard(int(number))
            arrived = signal.sigtimedwait([int(number)], float(seconds))
            os.write(channel, b"y" if arrived else b"n")
        else:
            # A signal that never reached the launcher must not be taken for a later one that does.
            for old in unclaimed:
                signal.sigtimedwait([old], 0)
            unclaimed = {*signal.sigpending()}


if __name__ == "__main__":
    channel, command = map(int, os.environ["TRAINVITALS_WITNESS"].split())
    try:
        _watch(channel, command)
    except ProcessLookupError:
        sys.exit()
    except ConnectionError:
        pass
    os.kill(command, signal.SIGKILL)  # the launcher was killed, or it would have ended this process
