"""`trainvitals top`: a live view that follows a run's files."""

import argparse
import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console, Group
from rich.live import Live

from trainvitals.pipeline.faults import ConfigError
from trainvitals.report.aggregate.history import History
from trainvitals.report.read.locate import find_run
from trainvitals.report.read.reader import RunReader, require_events
from trainvitals.report.render import terminal
from trainvitals.report.render.dashboard import frame

_LONGEST_INTERVAL_S = 86_400
_MOST_DRAWING_FRAC = 0.2  # of the time, while the rest of a run is being read

_Draw = Callable[[History, str | None], None]


def run(args: argparse.Namespace) -> int:
    if not 0 < args.interval <= _LONGEST_INTERVAL_S:
        raise ConfigError(f"--interval must be above 0 s and at most a day, not {args.interval:g}")
    reader = RunReader(find_run(args.dir), recent=True)
    history = reader.read()
    if reader.partial and not history.processes:  # the files' ends are damaged
        reader = RunReader(reader.root)
        with terminal.progress() as progress:
            history = reader.read(progress)
    require_events(history)
    console = terminal.console(widest=None)
    if args.once:
        unread = "Only the latest events were read; `trainvitals report` reads them all."
        terminal.show(console, frame(history, console.options, unread if reader.partial else None))
        return 0
    on_terminal = console.is_terminal and not console.is_dumb_terminal
    with contextlib.suppress(KeyboardInterrupt), _screen(console, redraw=on_terminal) as draw:
        if reader.partial:
            reader = _read_the_rest(reader, history, draw, args.interval)
            history = reader.read()
        draw(history, None)
        # A terminal is redrawn until Ctrl-C, since a run that has ended may be resumed or requeued.
        while on_terminal or any(folder.live for folder in history.folders):
            time.sleep(args.interval)
            history = reader.read()
            draw(history, None)
    return 0


def _read_the_rest(recent: RunReader, first: History, draw: _Draw, interval: float) -> RunReader:
    """Reads the run from its start, and meanwhile goes on showing its latest events."""
    draw(first, "Reading the earlier events.")
    due = time.monotonic() + interval

    def redraw_when_due(done: int, total: int) -> None:
        nonlocal due
        if (began := time.monotonic()) >= due:
            draw(recent.read(), f"Reading the earlier events: {done / max(total, 1):.0%}.")
            due = began + max(interval, (time.monotonic() - began) / _MOST_DRAWING_FRAC)

    whole = RunReader(recent.root)
    whole.read(redraw_when_due)
    return whole


@contextlib.contextmanager
def _screen(console: Console, *, redraw: bool) -> Iterator[_Draw]:
    """Draws each frame over the last or, into a pipe or a file, below it."""
    live = Live(console=console, auto_refresh=False, vertical_overflow="ellipsis")
    first = True

    def draw(history: History, unread: str | None) -> None:
        nonlocal first
        view = frame(history, console.options, unread)
        if redraw:
            live.update(view, refresh=True)
        else:
            terminal.show(console, view if first else Group("", view))
        first = False

    with live if redraw else contextlib.nullcontext():
        yield draw
