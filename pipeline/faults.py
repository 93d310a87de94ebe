"""The two ways to go wrong: a mistake fails at start-up, and a fault is survived."""

import contextlib
import re
import sys
from collections import Counter
from collections.abc import Iterator

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_MOST_WARNINGS = 200


class ConfigError(ValueError):
    """A mistake in the configuration, or a run directory that cannot be used."""


def printable(text: str) -> str:
    """Spells out control characters, so that a user's text cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match.group())[1:-1], text)


def say(message: str) -> None:
    """Tells the user on stderr. Not `warnings.warn`, which a filter can turn into an error."""
    with contextlib.suppress(Exception):  # stderr may be closed, or on a full disk
        sys.stderr.write(f"trainvitals: {printable(message)}\n")
        sys.stderr.flush()


def describe(error: BaseException) -> str:
    """An exception's type and text, even if its `__str__` is broken."""
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


class Faults:
    """One agent's faults, counted by their origin. Each sort is warned of once."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._said: set[tuple[str, str]] = set()

    def notice(self, origin: str, message: str, *, key: str | None = None) -> None:
        """Says `message` once per `key` (by default, per text), without counting a fault."""
        sort = (origin, message if key is None else key)
        if sort not in self._said and len(self._said) < _MOST_WARNINGS:
            self._said.add(sort)
            say(f"{origin}: {message}")

    def record(self, origin: str, message: str, *, key: str | None = None) -> None:
        self.counts[origin] += 1
        self.notice(origin, message, key=key)

    def survived(self, origin: str, error: BaseException) -> None:
        self.record(origin, f"{describe(error)} (training goes on)", key=type(error).__name__)

    @contextlib.contextmanager
    def surviving(self, origin: str) -> Iterator[None]:
        """A block whose exception is counted, warned of once and swallowed."""
        try:
            yield
        except Exception as error:
            self.survived(origin, error)
