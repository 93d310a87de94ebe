"""Every event as a line of strict JSON."""

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from trainvitals.pipeline.encoding import json_lines
from trainvitals.pipeline.events import Event
from trainvitals.pipeline.faults import say
from trainvitals.pipeline.file_sink import FileSink
from trainvitals.pipeline.plugins import Run
from trainvitals.pipeline.rundir.layout import EVENTS_FILE
from trainvitals.sinks.append_file import AppendFile

_BLOCK = 1 << 16


class JsonlSink(FileSink):
    """A sink that appends to `events.jsonl`, the record that `trainvitals report` reads."""

    def __init__(self, dir: Path | None = None, all_ranks: bool = True) -> None:
        super().__init__(dir, all_ranks)

    async def open(self, run: Run) -> None:
        path = self.make_folder(run) / EVENTS_FILE
        if path.is_file():
            _repair_last_line(path)
        self._file = AppendFile(path)

    async def write(self, events: Sequence[Event]) -> None:
        await self._file.append(json_lines(events))

    async def close(self) -> None:
        await self._file.close()


def _repair_last_line(path: Path) -> None:
    with path.open("r+b") as file:
        start = end = file.seek(0, os.SEEK_END)
        while start > 0:
            block_start = file.seek(max(0, start - _BLOCK))
            newline = file.read(start - block_start).rfind(b"\n")
            start = block_start + newline + 1
            if newline >= 0:
                break
        if start == end:
            return
        file.seek(start)
        try:
            msgspec.json.decode(file.read())
        except (msgspec.DecodeError, ValueError):
            file.truncate(start)
            say(f"{path}: removed the last line, which was cut short")
        else:
            file.write(b"\n")
