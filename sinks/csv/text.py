"""Values and names as CSV text, which no spreadsheet takes for a formula."""

import enum
import re
from collections.abc import Sequence
from typing import Any, get_args

import msgspec

from trainvitals.pipeline.encoding import encodable, json_text
from trainvitals.pipeline.events import Stage
from trainvitals.pipeline.faults import shortened

LONGEST_CELL = 130_000  # Python's csv module refuses more than 131,072 characters
BLANK = msgspec.Raw(b"")  # stands in a column that the row has no value for

# Text that already starts with an apostrophe before a formula gets one more, so none collide.
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]|^\s|^\ufeff')
_STAGES = [(f'"{stage}"'.encode(), stage.encode()) for stage in get_args(Stage)]

_encode_lines = msgspec.json.Encoder().encode_lines


def text_cell(text: str) -> bytes:
    text = encodable(text).replace("\0", "\\0")  # readers stop at a NUL, or refuse it
    text = shortened(text, LONGEST_CELL)
    if _FORMULA.match(text):
        text = "'" + text
    if _NEEDS_QUOTES.search(text):
        text = '"' + text.replace('"', '""') + '"'
    return text.encode()


def name_in(cell: bytes) -> str:
    """The reverse of `text_cell`."""
    text = cell.decode()
    if text.startswith('"'):
        text = text[1:-1].replace('""', '"')
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def _cell(value: Any) -> bytes:
    if isinstance(value, enum.Enum):
        value = value.value
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or value is BLANK:
        return b""
    if isinstance(value, bool | float):
        return repr(value).encode()
    if isinstance(value, str):
        return text_cell(value)
    text = json_text(value)
    if isinstance(value, int):
        return text
    return text_cell(msgspec.json.decode(text) if text.startswith(b'"') else text.decode())


def encode_rows(rows: Sequence[tuple[Any, ...]], newline: bytes) -> bytes:
    return _numeric_rows(rows, newline) or b"".join(
        b",".join(map(_cell, row)) + newline for row in rows
    )


def sparse_row(places: Sequence[int], values: Sequence[Any], width: int, newline: bytes) -> bytes:
    """A row whose few `values` stand at ascending `places`. Its time does not grow with `width`."""
    parts, last = [], 0
    for place, value in zip(places, values, strict=True):
        parts += [b"," * (place - last), _cell(value)]
        last = place
    return b"".join([*parts, b"," * (width - 1 - last), newline])


def _numeric_rows(rows: Sequence[tuple[Any, ...]], newline: bytes) -> bytes | None:
    """A JSON array of numbers is a CSV row in brackets, and msgspec writes it ten times faster."""
    try:
        data = _encode_lines(rows)
    except Exception:
        return None
    if b"n" in data:
        shorter = data.replace(b"null", b"")
        if len(data) - len(shorter) != 4 * sum([row.count(None) for row in rows]):
            return None  # NaN and the infinities are null too
        data = shorter
    if b"u" in data or b"f" in data or b"{" in data:  # true, false or a mapping
        return None
    for quoted, bare in _STAGES:
        if b'"' not in data:
            break
        data = data.replace(quoted, bare)
    data = data[1:-2].replace(b"]\n[", newline)
    return None if b'"' in data or b"[" in data else data + newline
