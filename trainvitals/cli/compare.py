"""`trainvitals compare`: runs side by side."""

import argparse

from trainvitals.pipeline.faults import ConfigError
from trainvitals.report.read.locate import find_run
from trainvitals.report.read.reader import read_history
from trainvitals.report.render import terminal
from trainvitals.report.render.comparison import compare, print_comparison
from trainvitals.report.rules.analysis import analyse


def run(args: argparse.Namespace) -> int:
    if len(args.dirs) < 2:
        raise ConfigError("compare needs at least two run directories")
    reports = []
    for root in [find_run(folder) for folder in args.dirs]:
        with terminal.progress() as progress:
            reports.append(analyse(read_history(root, progress)))
    comparison = compare(reports)
    if args.json:
        terminal.print_json(comparison)
    else:
        print_comparison(comparison, terminal.console(widest=max(110, 28 * len(reports))))
    return 0
