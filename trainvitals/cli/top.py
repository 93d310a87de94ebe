"""`trainvitals top`: a live view that follows a run's files."""

import argparse
import contextlib
import time

from rich.console import Console
from rich.live import Live

from trainvitals.pipeline.faults import ConfigError
from trainvitals.report.aggregate.history import History
from trainvitals.report.read.locate import find_run
from trainvitals.report.read.reader import RunReader, require_events
from trainvitals.report.render import terminal
from trainvitals.report.render.dashboard import frame

_LONGEST_INTERVAL_S = 86_400


def run(args: argparse.Namespace) -> int:
    if not 0 < args.interval <= _LONGEST_INTERVAL_S:
        raise ConfigError(f"--interval must be above 0 s and at most a day, not {args.interval:g}")
    reader = RunReader(find_run(args.dir))
    with terminal.progress() as progress:
        history = require_events(reader.read(progress))
    console = terminal.console(widest=None)
    if args.once:
        terminal.show(console, frame(history, console.options))
        return 0
    with contextlib.suppress(KeyboardInterrupt):
        if console.is_terminal and not console.is_dumb_terminal:
            _watch(reader, history, console, args.interval)
        else:
            _log(reader, history, console, args.interval)
    return 0


def _watch(reader: RunReader, history: History, console: Console, interval: float) -> None:
    """Redraws until Ctrl-C, since a run that has ended may be resumed or requeued."""
    with Live(console=console, auto_refresh=False, vertical_overflow="ellipsis") as live:
        while True:
            live.update(frame(history, console.options), refresh=True)
            time.sleep(interval)
            history = reader.read()


def _log(reader: RunReader, history: History, console: Console, interval: float) -> None:
    """Into a pipe or a file, prints frames until nothing writes to the run."""
    terminal.show(console, frame(history, console.options))
    while any(folder.live for folder in history.folders):
        time.sleep(interval)
        history = reader.read()
        console.print()
        terminal.show(console, frame(history, console.options))
