"""One CSV file that takes new columns cheaply, and is valid at every moment.

Readers accept rows that are shorter than the header, so a new column needs only a longer header.
It grows in place, into room reserved as carriage returns, which readers skip as blank lines and a
terminal does not show. Closing rewrites the file once, to make it rectangular.
"""

import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

from trainvitals.pipeline.faults import say
from trainvitals.pipeline.workers.sink_worker import note_progress
from trainvitals.sinks.append_file import AppendFile
from trainvitals.sinks.csv.scan import CannotContinue, Shape, cells_of, chunks, records, scan
from trainvitals.sinks.csv.text import BLANK, encode_rows, name_in, text_cell

Row = tuple[tuple[str, ...], tuple[Any, ...]]  # names, and their values

MOST_COLUMNS = 10_000
_LEAST_ROOM = 32_768
_ROOM_KEPT = 3  # so that the reserved room is never mistaken for a plain CRLF
_PAGE = 4096
_CELLS_AT_ONCE = 50_000
_MOST_CACHED_CELLS = 100_000


class Table:
    """One CSV file, with its columns."""

    def __init__(self, path: Path, *, required: str, ours: bool, sort: bool = False) -> None:
        """`required` is a column that an existing file must have; `ours`, that we wrote it."""
        self._path = path
        self._spare = path.with_name(f".{path.name}.new")
        self._sort = sort
        self._file = AppendFile(path)
        self._arrangers: dict[tuple[str, ...], Callable[[tuple[Any, ...]], tuple[Any, ...]]] = {}
        self._said_full = False
        self._spare.unlink(missing_ok=True)
        self._shape = Shape()
        if path.is_file() and path.stat().st_size:
            self._resume(required, ours)

    async def append(self, rows: Sequence[Row]) -> None:
        """Writes all of the rows or, if it raises, none."""
        runs = [
            (names, [values for _, values in run])
            for names, run in itertools.groupby(rows, itemgetter(0))
        ]
        unseen = dict.fromkeys(names for names, _ in runs if names not in self._arrangers)
        if unseen:
            await self._add_columns(itertools.chain.from_iterable(unseen))
        arranged = itertools.chain.from_iterable(
            map(self._arranger(names), values) for names, values in runs
        )
        at_once = max(1, _CELLS_AT_ONCE // len(self._shape.columns))
        slices = iter(lambda: list(itertools.islice(arranged, at_once)), [])
        await self._file.append(b"".join([encode_rows(s, self._shape.newline) for s in slices]))

    async def close(self) -> None:
        await self._file.close()
        if self._shape.untidy:
            columns = sorted(self._shape.columns) if self._sort else self._shape.columns
            self._rewrite(columns, self._rectangular(columns), reserve=False)

    def _resume(self, required: str, ours: bool) -> None:
        try:
            with self._path.open("rb") as stream:
                shape, tail = scan(stream, required)
        except CannotContinue as reason:
            names = (self._path.with_suffix(f".old-{n}.csv") for n in itertools.count(1))
            aside = self._path.rename(next(path for path in names if not path.exists()))
            say(f"cannot continue {self._path}, as {reason}; it is kept as {aside.name}")
            return
        if tail and not (ours or shape.untidy) and _looks_whole(tail, shape):
            with self._path.open("ab") as stream:  # an editor left out the final line end
                stream.write(b"\n" if tail.endswith(b"\r") else shape.newline)
        elif tail:
            os.truncate(self._path, self._path.stat().st_size - len(tail))
            say(f"{self._path}: removed the last row, which was cut short: {tail[:200]!r}")
        self._shape = shape

    def _arranger(self, names: tuple[str, ...]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
        """A function that puts values with these names in the order of the columns."""
        columns = self._shape.columns
        if names not in self._arrangers:
            if len(self._arrangers) * len(columns) > _MOST_CACHED_CELLS:
                self._arrangers.clear()
            place = {name: index for index, name in enumerate(names)}
            self._arrangers[names] = _picker([place.get(c, -1) for c in columns], BLANK, len(names))
        return self._arrangers[names]

    async def _add_columns(self, names: Iterable[str]) -> None:
        columns = self._shape.columns
        known = set(columns)
        new = [name for name in dict.fromkeys(names) if name not in known]
        room = max(0, MOST_COLUMNS - len(columns))
        if len(new) > room and not self._said_full:
            self._said_full = True
            say(
                f"{self._path} has reached {MOST_COLUMNS:,} columns, so it leaves out "
                f'"{new[room]}" and later new names; a JSONL sink still has them'
            )
        new = sorted(new[:room]) if self._sort else new[:room]
        if not new:
            return
        if not columns and os.path.lexists(self._path):  # empty, and perhaps a link to elsewhere
            header = b",".join(map(text_cell, new))
            await self._file.append(header + b"\n")
            self._shape = Shape(new, names_end=len(header), body_start=len(header) + 1)
        elif not self._grow_in_place(new):
            await self._file.close()
            self._rewrite(columns + new, self._body() if columns else (), reserve=bool(columns))
        self._arrangers.clear()

    def _grow_in_place(self, new: list[str]) -> bool:
        shape = self._shape
        addition = b"".join(b"," + text_cell(name) for name in new)
        if shape.names_end + len(addition) + _ROOM_KEPT > shape.body_start:
            return False
        # A kill can end a write between two pages, which must still leave a usable header.
        cuts = range(-shape.names_end % _PAGE or _PAGE, len(addition), _PAGE)
        if not all(_harmless_cut(addition[:cut], shape.columns) for cut in cuts):
            return False
        with self._path.open("r+b") as stream:
            stream.seek(shape.names_end)
            stream.write(addition)
        shape.columns = shape.columns + new
        shape.names_end += len(addition)
        return True

    def _body(self) -> Iterator[bytes]:
        with self._path.open("rb") as stream:
            stream.seek(self._shape.body_start)
            yield from chunks(stream)

    def _rectangular(self, columns: list[str]) -> Iterator[bytes]:
        width, newline = len(columns), self._shape.newline
        place = {name: index for index, name in enumerate(self._shape.columns)}
        reorder = None if columns == self._shape.columns else itemgetter(*map(place.get, columns))
        for chunk in self._body():
            rows = [row for line in records(chunk) if (row := line.rstrip(b"\r")).strip()]
            if reorder is None and b'"' not in chunk:
                rows = [row + b"," * (width - 1 - row.count(b",")) for row in rows]
            else:
                padded = (cells + [b""] * (width - len(cells)) for cells in map(cells_of, rows))
                rows = [b",".join(reorder(cells) if reorder else cells) for cells in padded]
            yield newline.join([*rows, b""])

    def _rewrite(self, columns: list[str], body: Iterable[bytes], *, reserve: bool) -> None:
        names = self._shape.bom + b",".join(map(text_cell, columns))
        room = b"\r" * max(_LEAST_ROOM, 3 * len(names)) if reserve else b""
        header = names + room + self._shape.newline
        try:
            with self._spare.open("wb") as stream:
                stream.write(header)
                for count, chunk in enumerate(body, 1):
                    stream.write(chunk)
                    if count % 256 == 0:  # in steps, so that no one wait looks like a hang
                        os.fsync(stream.fileno())
                if self._shape.columns:
                    stream.flush()
                    os.fsync(stream.fileno())  # or a node that fails could keep neither file
                    shutil.copymode(self._path, self._spare)
            note_progress()
            self._spare.replace(self._path)
        finally:
            self._spare.unlink(missing_ok=True)
        self._shape = replace(
            self._shape,
            columns=columns,
            names_end=len(names),
            body_start=len(header),
            untidy=reserve,
        )


def _picker(
    indices: list[int], blank: Any, count: int
) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """Picks `indices` from `count` values; the index -1 picks `blank`."""
    if indices == list(range(count)):
        return tuple
    pick, filler = itemgetter(*indices), (blank,)
    return pick if -1 not in indices else lambda values: pick(values + filler)


def _looks_whole(tail: bytes, shape: Shape) -> bool:
    try:
        cells = cells_of(tail)
    except CannotContinue:
        return False
    return len(cells) == len(shape.columns) and b"\0" not in tail


def _harmless_cut(start: bytes, columns: list[str]) -> bool:
    try:
        names = [name_in(cell) for cell in cells_of(start)[1:]]
    except (CannotContinue, UnicodeDecodeError):
        return False
    return len({*columns, *names}) == len(columns) + len(names) and all(names)
