"""A report on one screen of a terminal."""

import io
from collections.abc import Sequence

from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from trainvitals.report.render.sentences import (
    ATTEMPT_HEADINGS,
    VERDICT_NAMES,
    attempt_cells,
    cause_name,
    cost_place,
    facts,
    finding_title,
    goodput_line,
    last_moments,
    noteworthy_ranks,
    rank_cells,
    rank_headings,
    setting_text,
    speedup_text,
    status_line,
    time_note,
    time_parts,
    untold_findings,
)
from trainvitals.report.render.terminal import WIDEST, show
from trainvitals.report.results import Cost, Finding, RankSummary, Report
from trainvitals.report.units import duration, one_line, percent, plural

_VERDICT_STYLES = {"compute_bound": "bold green", "inconclusive": "bold"}
_SEVERITY_STYLES = {"critical": "bold red", "warning": "bold yellow", "info": "bold"}
_BAR_CELLS = 30
_SHOWN_RANKS = 4
_SHOWN_COSTS = 4
_SHOWN_FINDINGS = 4
_SHOWN_ATTEMPTS = 3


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
        (f"{finding_title(finding)}:", _SEVERITY_STYLES[finding.severity]),
        f" {one_line(finding.message, 400)} {one_line(finding.action or '', 400)}",
    )


def _more(hidden: int, noun: str) -> list[Text]:
    return [Text(f"and {plural(hidden, f'more {noun}')}, in --html", "dim")] * (hidden > 0)


def add_troubles(grid: Table, report: Report) -> None:
    """The findings that the verdict has not already told, and what could not be read."""
    if findings := untold_findings(report):
        shown = map(finding_text, findings[:_SHOWN_FINDINGS])
        grid.add_row("Findings", Group(*shown, *_more(len(findings) - _SHOWN_FINDINGS, "finding")))
    if report.problems:
        grid.add_row("Unread", "\n".join(map(one_line, report.problems)))


def print_report(report: Report, console: Console, *, request: bool = False) -> None:
    """What to request next time is added for a run under Slurm, or with `request`."""
    grid = sections()
    if died := report.post_mortem:
        cause = Text(one_line(died.message), "bold red")
        grid.add_row("Ended", Group(cause, *filter(None, (last_moments(died), died.action))))
    grid.add_row("Verdict", verdict_text(report))
    if costs := report.costs:
        more = _more(len(costs) - _SHOWN_COSTS, "cost")
        grid.add_row("Could save", Group(cost_table(costs[:_SHOWN_COSTS]), *more))
    add_troubles(grid, report)
    if not report.findings:
        grid.add_row("Findings", "none")
    grid.add_row()
    _add_figures(grid, report, ascii_only=console.options.ascii_only)
    request = request or any(attempt.job_id for attempt in report.history)
    if request:
        grid.add_row("For a paper", report.paper_paragraph)
        margin = [f"With a margin of {percent(report.request.margin_frac)}."]
        if notes := margin * bool(report.request.sbatch) + report.request.notes:
            grid.add_row("Next time", " ".join(notes))
    show(console, Group(heading(report), "", grid))
    if request:
        for line in report.request.sbatch:  # flush left, because sbatch ignores an indented line
            console.print(line, soft_wrap=True)


def report_text(report: Report) -> str:
    text = io.StringIO()
    plain = Console(
        file=text, width=WIDEST, color_system=None, force_jupyter=False, markup=False, emoji=False
    )
    print_report(report, plain)
    return text.getvalue().rstrip()


def _add_figures(grid: Table, report: Report, *, ascii_only: bool) -> None:
    if time_parts(report):
        note = [Text(line, "dim") for line in [time_note(report)] if line]
        grid.add_row("Time", Group(_time_table(report, ascii_only=ascii_only), *note))
    for label, line in facts(report):
        grid.add_row(label, line)
    if report.batch_forecast:
        grid.add_row("", Text(" ".join(report.batch_forecast.assumptions), "dim"))
    if settings := report.hyperparameters:
        line = " ".join(f"{name}={setting_text(value)}" for name, value in settings.items())
        grid.add_row("Settings", one_line(line, 90))
    if len(report.per_rank) > 1:
        table = rank_table(report.per_rank, report, _SHOWN_RANKS)
        grid.add_row("Ranks", Group(table, *_more(len(report.per_rank) - _SHOWN_RANKS, "rank")))
    if len(report.history) > 1:
        grid.add_row("Attempts", _attempt_table(report))


def cost_table(costs: Sequence[Cost]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(justify="right", style="bold", no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(style="cyan", overflow="fold")
    table.add_column(overflow="fold")
    table.add_column(justify="right", no_wrap=True)
    for cost in costs:
        table.add_row(
            percent(cost.frac),
            cause_name(cost.cause),
            cost_place(cost),
            one_line(cost.action, 400),
            speedup_text(cost.speedup_if_fixed),
        )
    return table


def _attempt_table(report: Report) -> Group:
    table = Table(*ATTEMPT_HEADINGS, box=None, pad_edge=False, header_style="dim")
    for attempt in report.history[-_SHOWN_ATTEMPTS:]:
        table.add_row(*attempt_cells(attempt))
    hidden = len(report.history) - _SHOWN_ATTEMPTS
    earlier = f"{plural(hidden, 'earlier attempt')} in --html. " * (hidden > 0)
    return Group(table, *filter(None, [Text(earlier + goodput_line(report), "dim")]))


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
