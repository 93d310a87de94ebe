"""A report on one screen of a terminal."""

from collections.abc import Sequence

from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from trainvitals.report.render.sentences import (
    VERDICT_NAMES,
    facts,
    last_moments,
    noteworthy_ranks,
    rank_cells,
    rank_headings,
    status_line,
    time_parts,
)
from trainvitals.report.render.terminal import show
from trainvitals.report.results import Finding, RankSummary, Report
from trainvitals.report.units import duration, one_line, percent, plural

_VERDICT_STYLES = {"compute_bound": "bold green", "inconclusive": "bold"}
_SEVERITY_STYLES = {"critical": "bold red", "warning": "bold yellow", "info": "bold"}
_BAR_CELLS = 30
_SHOWN_RANKS = 4


def bar(fraction: float, cells: int, *, ascii_only: bool) -> str:
    filled = round(min(max(fraction, 0.0), 1.0) * cells)
    return ("#" if ascii_only else "█") * filled + ("." if ascii_only else "░") * (cells - filled)


def sections() -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True, min_width=9)
    grid.add_column(overflow="fold")
    return grid


def heading(report: Report) -> Text:
    return Text.assemble((one_line(report.dir), "bold"), f"  {status_line(report)}")


def verdict_text(report: Report) -> Text:
    style = _VERDICT_STYLES.get(report.verdict, "bold yellow")
    text = Text.assemble((f"{VERDICT_NAMES[report.verdict]}.", style), f" {report.summary}")
    return text.append(f"\n{report.advice}" if report.advice else "")


def finding_text(finding: Finding) -> Text:
    return Text.assemble(
        (f"{one_line(finding.code, 40)}:", _SEVERITY_STYLES[finding.severity]),
        f" {one_line(finding.message, 400)} {one_line(finding.action or '', 400)}",
    )


def add_troubles(grid: Table, report: Report) -> None:
    """The findings that the verdict has not already told, and what could not be read."""
    if findings := [found for found in report.findings if found.message != report.summary]:
        grid.add_row("Findings", Group(*map(finding_text, findings)))
    if report.problems:
        grid.add_row("Unread", "\n".join(map(one_line, report.problems)))


def print_report(report: Report, console: Console) -> None:
    grid = sections()
    if died := report.post_mortem:
        cause = Text(one_line(died.message), "bold red")
        grid.add_row("Ended", Group(cause, *filter(None, (last_moments(died), died.action))))
    grid.add_row("Verdict", verdict_text(report))
    add_troubles(grid, report)
    if not report.findings:
        grid.add_row("Findings", "none")
    grid.add_row()
    if time_parts(report):
        grid.add_row("Time", _time_table(report, ascii_only=console.options.ascii_only))
    for label, line in facts(report):
        grid.add_row(label, line)
    if report.batch_forecast:
        grid.add_row("", Text(" ".join(report.batch_forecast.assumptions), "dim"))
    if len(report.per_rank) > 1:
        grid.add_row("Ranks", rank_table(report.per_rank, report, _SHOWN_RANKS))
    if (hidden := len(report.per_rank) - _SHOWN_RANKS) > 0:
        grid.add_row("", Text(f"and {plural(hidden, 'more rank')}", "dim"))
    grid.add_row()
    grid.add_row("For a paper", report.paper_paragraph)
    margin = f"With a margin of {percent(report.request.margin_frac)}."
    grid.add_row(
        "Next time", " ".join([margin] * bool(report.request.sbatch) + report.request.notes)
    )
    show(console, Group(heading(report), "", grid))
    # Flush left, because sbatch ignores an indented line.
    for line in report.request.sbatch:
        console.print(line, soft_wrap=True)


def _time_table(report: Report, *, ascii_only: bool) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column()
    table.add_column(justify="right", no_wrap=True)
    table.add_column(justify="right")
    table.add_column(style="cyan", no_wrap=True, overflow="crop")
    for name, seconds in time_parts(report):
        share = seconds / report.time.wall_s if report.time.wall_s > 0 else 0.0
        shown = bar(share, _BAR_CELLS, ascii_only=ascii_only)
        table.add_row(name, duration(seconds), percent(share), shown)
    return table


def rank_table(ranks: Sequence[RankSummary], report: Report, most: int) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for name in rank_headings():
        table.add_column(name, justify="right", no_wrap=True)
    for rank in noteworthy_ranks(ranks, report, most):
        style = "yellow" if rank.rank == report.straggler_rank else None
        table.add_row(*rank_cells(rank), style=style)
    return table
