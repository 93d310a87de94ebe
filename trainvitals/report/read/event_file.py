"""Reads a folder's events as they grow, and keeps what is readable of a damaged file."""

import codecs
import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from functools import reduce
from operator import or_
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, get_args, get_origin

import msgspec

from trainvitals.pipeline.encoding import LONGEST_LINE_BYTES, NON_FINITE
from trainvitals.pipeline.events import (
    BUILT_IN_EVENTS,
    BUILT_IN_KINDS,
    Event,
    is_plugin_kind,
    kind_of,
)
from trainvitals.pipeline.rundir.layout import COMPRESSED_EVENTS_FILE
from trainvitals.report.read.compressed_lines import CompressedLines
from trainvitals.report.units import one_line, plural

_CHUNK_BYTES = 1 << 18  # its events stay in the CPU's cache
_MOST_KINDS = 5
_BAD_JSON = (msgspec.MsgspecError, ValueError, RecursionError)
_PLAUSIBLE = msgspec.Meta(ge=-(10**18), le=10**18)


def _plausible(annotation: Any) -> Any:
    if annotation in (int, float):
        return Annotated[annotation, _PLAUSIBLE]
    options = get_args(annotation)
    if get_origin(annotation) is Annotated:
        return _plausible(options[0])
    return _plausible(options[0]) | None if options[1:] == (NoneType,) else annotation


def _checked(event_type: type[Event]) -> Any:
    """The same event, refused if it has no time or a number that would overflow the analysis."""
    fields: list[Any] = [
        (field.name, _plausible(field.type), *([] if field.required else [field.default]))
        for field in msgspec.structs.fields(event_type)
        if _plausible(field.type) != field.type and field.name not in ("rank", "attempt")
    ]
    return msgspec.defstruct(
        event_type.__name__, fields, bases=(event_type,), tag=kind_of(event_type), kw_only=True
    )


_ANY_EVENT: Any = reduce(or_, map(_checked, BUILT_IN_EVENTS))
_decoder = msgspec.json.Decoder(_ANY_EVENT)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


class EventFile:
    """One folder's events, compressed or plain or both, and how far they have been read."""

    def __init__(self, path: Path) -> None:
        """`path` is that of the plain file, which need not exist."""
        self._plain = path
        self._compressed = CompressedLines(path.with_name(COMPRESSED_EVENTS_FILE))
        self.path = path  # the one that was read last
        self.skipped = 0
        self._plain_offset = 0
        self._corrupt = 0
        self._first_corrupt = ""
        self._unknown: Counter[str] = Counter()
        self._torn = False
        self._failure: str | None = None

    @property
    def offset(self) -> int:
        return self._compressed.members.offset + self._plain_offset

    def size(self) -> int:
        return _size(self._compressed.path) + _size(self._plain)

    def skip_to_last(self, count: int) -> None:
        """Moves on to a line that leaves about the last `count` bytes of them."""
        start = _size(self._plain) - count
        with contextlib.suppress(OSError):
            self._compressed.skip_to_last(max(-start, 0))
        if start > 0:
            with contextlib.suppress(OSError), self._plain.open("rb") as file:
                file.seek(start - 1)
                file.readline(count + 1)
                self._plain_offset = file.tell()
        self.skipped = self.offset

    def read(self, *, finished: bool) -> Iterator[list[Event]]:
        """New events, a chunk at a time. A last line without its end waits, unless `finished`."""
        self._failure, self._torn = None, False
        try:
            if has_compressed := self._compressed.path.is_file():
                self.path = self._compressed.path
                yield from (self._decode(memoryview(lines)) for lines in self._compressed.read())
                self._torn = finished and bool(self._compressed.unfinished)
            if self._plain.is_file():
                self.path = self._plain
                yield from self._read_plain(finished)
            elif not has_compressed:
                self._failure = "is missing; the report needs the jsonl sink"
        except OSError as error:
            self._failure = f"cannot be read: {error.strerror}"

    def _read_plain(self, finished: bool) -> Iterator[list[Event]]:
        with self._plain.open("rb") as file:
            head = file.read(len(codecs.BOM_UTF8))
            if head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
                self._failure = "was saved as UTF-16; convert it to UTF-8"
                return
            if head == codecs.BOM_UTF8:
                self._plain_offset = self._plain_offset or len(head)
            end = os.fstat(file.fileno()).st_size  # a fast writer must not keep us here
            while self._plain_offset < end:
                file.seek(self._plain_offset)
                data = file.read(_CHUNK_BYTES)
                if b"\n" not in data:
                    data += file.readline(LONGEST_LINE_BYTES)
                whole = data.rfind(b"\n") + 1
                if not whole and len(data) < LONGEST_LINE_BYTES:
                    yield self._last_line(data) if finished else []
                    return
                events = self._decode(memoryview(data)[: whole or None])
                self._plain_offset += whole or len(data)
                yield events

    def _last_line(self, line: bytes) -> list[Event]:
        try:
            events: list[Event] = _decoder.decode_lines(line)
        except _BAD_JSON:
            self._torn = bool(line.strip())
            return []
        self._plain_offset += len(line)
        return events

    def _decode(self, data: memoryview) -> list[Event]:
        try:
            events = _decoder.decode_lines(data)
        except _BAD_JSON:
            events = []
            for index, line in enumerate(bytes(data).split(b"\n")):
                try:
                    events.append(_decoder.decode(line))
                except _BAD_JSON:
                    events += self._salvage(line, index)
        return events

    def _lines_before_chunk(self) -> int:
        """Counted only when one is corrupt, since counting costs a fifth as much as decoding."""
        with self.path.open("rb") as file:
            return sum(
                file.read(min(_CHUNK_BYTES, self._plain_offset - start)).count(b"\n")
                for start in range(0, self._plain_offset, _CHUNK_BYTES)
            )

    def _salvage(self, line: bytes, index: int) -> list[Event]:
        # A crash can leave a hole of zeros, and joined files a byte order mark, before a line.
        line = line.strip(b"\0 \t\r").removeprefix(codecs.BOM_UTF8)
        if not line:
            return []
        try:
            fields = msgspec.json.decode(line, type=dict[str, Any])
            kind = fields.get("kind")
            if isinstance(kind, str) and is_plugin_kind(kind):
                return []  # it is the plugin's to read
            if isinstance(kind, str) and kind not in BUILT_IN_KINDS:
                listed = kind in self._unknown or len(self._unknown) < _MOST_KINDS
                self._unknown[kind if listed else "..."] += 1
                return []
            measured = {
                name: value
                for name, value in fields.items()
                if not (isinstance(value, str) and value in NON_FINITE)
            }
            return [_decoder.decode(msgspec.json.encode(measured))]
        except _BAD_JSON as error:
            self._corrupt += 1
            if not self._first_corrupt:
                counted = self.path == self._plain and not self.skipped
                line_number = self._lines_before_chunk() + index + 1 if counted else "?"
                self._first_corrupt = f"line {line_number}: {error}"
            return []

    def problems(self) -> list[str]:
        found = [self._failure] if self._failure else []
        if self._corrupt:
            found.append(
                f"has {plural(self._corrupt, 'corrupt line')}, skipped "
                f"({'the first is ' * (self._corrupt > 1)}{one_line(self._first_corrupt, 200)})"
            )
        if damaged := self._compressed.members.damaged:
            found.append(f"is damaged in {plural(damaged, 'place')}, so some events were skipped")
        if self._torn:
            found.append("ends in a line that was cut short, skipped")
        if self._unknown:
            kinds = ", ".join(one_line(kind, 40) for kind in self._unknown)
            found.append(
                f"has {plural(self._unknown.total(), 'event')} of a kind unknown to the report, "
                f"skipped ({kinds})"
            )
        return found
