"""Empty files in the run directory, by which a job's processes agree on who sends an alert."""

import contextlib
import hashlib
import os
from pathlib import Path

_FOLDER = ".alerts"
_LASTING = "lasting."  # the prefix of marks that outlive an attempt


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]


class Board:
    """The marks of one webhook in one run directory.

    If they cannot be written, every claim succeeds: a repeated alert is better than a lost one.
    """

    def __init__(self, root: Path, url: str, attempt: str) -> None:
        """The first process of each `attempt` clears the marks of the one before."""
        self._folder = root.absolute() / _FOLDER / digest(url)
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
        earlier = [name for name in self._names() if not name.startswith(_LASTING)]
        if self.claim(f"began.{digest(attempt)}", lasting=True):
            for name in earlier:
                self.remove(name)

    def claim(self, name: str, *, lasting: bool = False) -> bool:
        """Makes a mark, and says whether this process was the first to."""
        try:
            (self._folder / (_LASTING * lasting + name)).touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def count(self, prefix: str, *, lasting: bool = False) -> int:
        return sum(name.startswith(_LASTING * lasting + prefix) for name in self._names())

    def remove(self, name: str, *, lasting: bool = False) -> None:
        with contextlib.suppress(OSError):
            (self._folder / (_LASTING * lasting + name)).unlink()

    def _names(self) -> list[str]:
        try:
            return os.listdir(self._folder)
        except OSError:
            return []
