"""Reads the lines of an events.jsonl.gz as it grows."""

import os
from collections.abc import Iterator
from pathlib import Path

from trainvitals.pipeline.encoding import LONGEST_LINE_BYTES
from trainvitals.pipeline.gzip_members import MemberReader, last_member

_USUAL_RATIO = 5


class CompressedLines:
    """One compressed file, and how far it has been read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.members = MemberReader()
        self.unfinished = b""  # the start of a line

    def skip_to_last(self, count: int) -> None:
        """Moves on to a member that leaves at least about `count` bytes of lines."""
        with self.path.open("rb") as file:
            before = os.fstat(file.fileno()).st_size - count // _USUAL_RATIO
            self.members = MemberReader(last_member(file, before) or 0)

    def read(self) -> Iterator[bytes]:
        """Runs of whole lines. A line that damage has cut is among them, to be counted."""
        with self.path.open("rb") as file:
            for piece in self.members.read(file, os.fstat(file.fileno()).st_size):
                data = self.unfinished + piece
                whole = data.rfind(b"\n") + 1
                if not piece or len(data) - whole > LONGEST_LINE_BYTES:
                    whole = len(data)
                self.unfinished = data[whole:]
                if whole:
                    yield data[:whole]
