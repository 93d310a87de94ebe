"""Runs a command so that its output, signals and exit status pass through this process."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

_NAMES = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_SENT_BY_KERNEL = 0x80  # si_code of a key pressed at the terminal, which the child gets as well


class Child:
    """The command under `run`. Make it before any thread starts, so that all hold its signals."""

    def __init__(self) -> None:
        known = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
        self._passed_on = {s for s in known if signal.getsignal(s) != signal.SIG_IGN}
        if sys.platform == "linux":
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._mask = signal.pthread_sigmask(
                signal.SIG_BLOCK, {*self._passed_on, signal.SIGCHLD}
            )

    def run(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        """Returns the exit status, or minus the signal that ended the command."""
        if sys.platform == "linux":
            return self._run_knowing_senders(command, environment)
        else:  # noqa: RET505 (mypy skips a platform's branch only when it is spelled out)
            return self._run_portably(command, environment)

    def _run_knowing_senders(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        pid = os.posix_spawnp(
            command[0],
            list(command),
            environment,
            setsigmask=self._mask,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these; others must not
        )
        while True:
            received = signal.sigwaitinfo({*self._passed_on, signal.SIGCHLD})
            typed = received.si_code == _SENT_BY_KERNEL and received.si_signo != signal.SIGHUP
            # One that the child sent was for its whole group, so it has it already.
            if received.si_signo != signal.SIGCHLD and not typed and received.si_pid != pid:
                os.kill(pid, received.si_signo)
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)

    def _run_portably(self, command: Sequence[str], environment: Mapping[str, str]) -> int:
        process = subprocess.Popen(command, env=environment)

        def pass_on(number: int, _: object) -> None:
            if number != signal.SIGINT or not sys.stdin.isatty():
                with contextlib.suppress(ValueError):  # Windows cannot send them all
                    process.send_signal(number)

        for number in self._passed_on:
            signal.signal(number, pass_on)
        return process.wait()


def die_as_the_child_did(number: int) -> None:
    """So that a shell, torchrun or Slurm sees the same ending as it would without us."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core file would replace the child's
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    os.kill(os.getpid(), number)
