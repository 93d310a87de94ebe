"""The console that every command prints to, and its progress bar."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from rich.console import Console, RenderableType
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn
from rich.text import Text

from trainvitals.pipeline.encoding import json_text
from trainvitals.pipeline.faults import say
from trainvitals.report.read import reader
from trainvitals.report.units import size

WIDEST = 110
_QUICK_BYTES = 50_000_000  # read before anyone could wonder
_PIPED_STEPS = 4


def console(*, widest: int | None = WIDEST, piped: int | None = None) -> Console:
    """Prints strings as they are: nothing in a user's text is taken for markup."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    screen = Console(markup=False, emoji=False, highlight=False)
    if widest and (screen.width > widest or not screen.is_terminal):
        screen.width = widest
    if piped and not screen.is_terminal and "COLUMNS" not in os.environ:
        screen.width = piped
    return screen


def show(screen: Console, renderable: RenderableType) -> None:
    """Prints without the spaces that pad a table, which wrap when a log is read narrower."""
    for segments in screen.render_lines(renderable, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        screen.print(line, soft_wrap=True)


def print_json(value: Any) -> None:
    sys.stdout.buffer.write(msgspec.json.format(json_text(value)) + b"\n")
    sys.stdout.buffer.flush()


@contextmanager
def progress() -> Iterator[reader.OnProgress]:
    """Shows on stderr how much of a large run has been read."""
    errors = Console(stderr=True)
    columns = ("Reading events", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=errors, transient=True, redirect_stdout=False)
    task = bar.add_task("")
    told = 0

    def advance(done: int, total: int) -> None:
        nonlocal told
        if total < _QUICK_BYTES:
            return
        if errors.is_terminal:
            bar.update(task, completed=done, total=total)
            bar.start()
        elif (reached := done * _PIPED_STEPS // total) > told:
            told = reached
            say(f"read {done / total:.0%} of {size(total)}")

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
