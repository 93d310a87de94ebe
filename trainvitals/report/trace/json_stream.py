"""Reads a Chrome trace's events one at a time, so that the file need not fit in memory.

The profiler does not always write valid JSON: some versions leave `inf`, `nan` or `N/A` bare, and
backslashes or control characters unescaped. Streaming parsers stop at those, so this one drives
the standard library's decoder, which says where they are.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

_CHUNK_CHARS = 1 << 17
_LONGEST_VALUE_CHARS = 1 << 26
_SEPARATORS = re.compile(r"[\s,]*")
_BARE_WORD = re.compile(r"-?(?:inf|nan)\b|N/A")
_LONGEST_TOKEN_CHARS = 32  # an error this near the buffer's end may be a token cut in two


class CutShort(Exception):
    """The text ends inside a value."""


class Malformed(Exception):
    """The text is not JSON. The message gives the line."""


class EventStream:
    """The items of `traceEvents`, or of a bare list. Other top-level keys gather in `header`."""

    def __init__(self, read: Callable[[int], str]) -> None:
        self.header: dict[str, Any] = {}
        self.has_event_list = False
        self._read = read
        self._decode = json.JSONDecoder(strict=False).raw_decode
        self._text = ""
        self._at = 0
        self._lines_before = 0

    def __iter__(self) -> Iterator[Any]:
        if self._take("["):
            yield from self._items()
        elif self._take("{"):
            while not self._take("}"):
                key = self._value()
                if not isinstance(key, str) or not self._take(":"):
                    raise self._malformed("Expecting a key and ':'", self._at)
                if key == "traceEvents" and self._take("["):
                    yield from self._items()
                else:
                    self.header[key] = self._value()
        else:
            raise self._malformed("Expecting '{'", self._at)
        while self._read(_CHUNK_CHARS):
            pass  # gzip checks its sum only at the end

    def _items(self) -> Iterator[Any]:
        self.has_event_list = True
        while not self._take("]"):
            yield self._value()

    def _take(self, character: str) -> bool:
        """Moves past `character` if it comes next."""
        found = self._peek() == character
        self._at += found
        return found

    def _peek(self) -> str:
        while True:
            if separators := _SEPARATORS.match(self._text, self._at):
                self._at = separators.end()
            if self._at < len(self._text):
                return self._text[self._at]
            if not self._refill():
                raise CutShort

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                self._recover(error)
            except (RecursionError, ValueError):
                raise self._malformed("A value is too deep or too long", self._at) from None
            else:
                # A number that ends near the buffer's end may go on in the next chunk.
                if len(self._text) - end > _LONGEST_TOKEN_CHARS or not self._refill():
                    self._at = end
                    return value

    def _recover(self, error: json.JSONDecodeError) -> None:
        """Mends the text or reads more of it, so that decoding can be tried again."""
        text, at = self._text, error.pos
        if error.msg == "Expecting value" and (word := _BARE_WORD.match(text, at)):
            self._text = f"{text[:at]}null{text[word.end() :]}"
        elif error.msg.startswith("Unterminated") or len(text) - at <= _LONGEST_TOKEN_CHARS:
            if len(text) - self._at > _LONGEST_VALUE_CHARS:
                raise self._malformed("A value is too long", self._at)
            if not self._refill():
                raise CutShort
        elif error.msg.startswith("Invalid \\"):
            at = text.rindex("\\", 0, at + 1)
            self._text = f"{text[:at]}\\{text[at:]}"
        else:
            raise self._malformed(error.msg, at)

    def _refill(self) -> bool:
        more = self._read(max(_CHUNK_CHARS, len(self._text) - self._at))
        if more:
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _malformed(self, why: str, at: int) -> Malformed:
        line = self._lines_before + self._text.count("\n", 0, at) + 1
        return Malformed(f"line {line}: {why}")
