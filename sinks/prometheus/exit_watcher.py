"""Marks a textfile as ended when its writer dies, which a killed process cannot do itself."""

import contextlib
import os
import socket
import subprocess
import weakref
from pathlib import Path

# The shell waits on a socket that only the writer holds, and so reads its end when that dies.
# A scheduler sends TERM to all of a job's processes, and may later KILL them all at once, so the
# file is marked then too. The trap ends `read`, which the loop starts again.
_SCRIPT = """
mark() {
    [ -f "$file" ] && { grep -aEv "$stale" "$file"; printf %s "$ending"; } > "$file.ended" &&
        mv -f "$file.ended" "$file"
}
file=$1 stale=$2 ending=$3
trap '' HUP INT QUIT PIPE ALRM USR1 USR2 XCPU
exec 3<&0
{
    trap 'echo >&3; mark; again=1' TERM
    echo >&3
    again=1
    while [ "$again" ]; do
        again=
        read -r _ <&3 && exit
    done
    mark
} &
"""
_START_S = 5.0
_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class ExitWatcher:
    """An idle shell that outlives this process. It is no child, so `os.wait` never sees it."""

    def __init__(self, file: Path, stale_pattern: str, ending: str) -> None:
        self._socket, theirs = socket.socketpair()
        _sockets.add(self._socket)
        with theirs:
            subprocess.run(
                ["/bin/sh", "-c", _SCRIPT, "trainvitals-textfile", file, stale_pattern, ending],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={"PATH": f"{os.defpath}:{os.environ.get('PATH', '')}", "LC_ALL": "C"},
                start_new_session=True,
                timeout=_START_S,
                check=True,
            )
        self._socket.settimeout(_START_S)
        self._socket.recv(1)  # it says when its trap is set
        self._socket.setblocking(False)

    def job_was_stopped(self) -> bool:
        """Whether the whole job has been sent SIGTERM."""
        try:
            return bool(self._socket.recv(1, socket.MSG_PEEK))
        except OSError:
            return False

    def dismiss(self) -> None:
        # A script may have restored SIGPIPE, and the shell may have been killed.
        with contextlib.suppress(OSError), self._socket:
            self._socket.send(b"\n", getattr(socket, "MSG_NOSIGNAL", 0))


def _close_inherited() -> None:
    """A forked loader worker would otherwise keep the socket open after its parent's death."""
    for inherited in _sockets:
        inherited.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
