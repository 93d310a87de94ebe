"""A report on one screen of a terminal."""

import io
from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from trainvitals.report.render.sentences import (
    ATTEMPT_HEADINGS,
    VERDICT_NAMES,
    attempt_cells,
    cause_name,
    cost_place,
    costs_note,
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
    tells_of_attempts,
    time_note,
    time_parts,
    untold_findings,
)
from trainvitals.report.render.terminal import WIDEST, show
from trainvitals.report.results import Finding, RankSummary, Report
from trainvitals.report.units import duration, one_line, percent, plural

_VERDICT_STYLES = {"compute_bound": "bold green", "inconclusive": "bold"}
_SEVERITY_STYLES = {"critical": "bold red", "warning": "bold yellow", "info": "bold"}
_BAR_CELLS = 30
_SCREEN_LINES = 40


class _Detail(NamedTuple):
    """How much of each part a report shows. The page always has all of it."""

    costs: int = 4
    findings: int = 4
    ranks: int = 4
    attempts: int = 3
    time_table: bool = True  # or else one line
    asides: bool = True  # the settings, and what the batch forecast assumes
    facts: bool = True  # beyond the speed
    longest_text: int = 400


# The first of these that fits the screen is printed.
_DETAILS = (
    _Detail(),
    _Detail(asides=False),
    _Detail(3, 3, 2, 3, time_table=False, asides=False),
    _Detail(2, 2, 0, 2, time_table=False, asides=False),
    _Detail(2, 2, 0, 0, time_table=False, asides=False, facts=False, longest_text=200),
    _Detail(1, 1, 0, 0, time_table=False, asides=False, facts=False, longest_text=120),
)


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


def finding_text(finding: Finding, longest: int) -> Text:
    return Text.assemble(
        (f"{finding_title(finding)}:", _SEVERITY_STYLES[finding.severity]),
        f" {one_line(finding.message, longest)} {one_line(finding.action or '', longest)}",
    )


def _more(hidden: int, noun: str) -> list[Text]:
    return [Text(f"and {plural(hidden, f'more {noun}')}, in --html", "dim")] * (hidden > 0)


def add_troubles(grid: Table, report: Report, detail: _Detail = _DETAILS[0]) -> None:
    """The findings that the verdict has not already told, and what could not be read."""
    if findings := untold_findings(report):
        shown = [finding_text(found, detail.longest_text) for found in findings[: detail.findings]]
        grid.add_row("Findings", Group(*shown, *_more(len(findings) - len(shown), "finding")))
    if problems := report.problems:
        lines = [one_line(line, detail.longest_text) for line in problems[: 2 * detail.findings]]
        grid.add_row("Unread", Group(*lines, *_more(len(problems) - len(lines), "problem")))


def print_report(report: Report, console: Console, *, request: bool = False) -> None:
    """What to request next time is added for a run under Slurm, or with `request`."""
    request = request or any(attempt.job_id for attempt in report.history)
    sbatch = report.request.sbatch if request else []
    room = max(_SCREEN_LINES, console.height - 2 if console.is_terminal else 0) - len(sbatch)
    for detail in _DETAILS:
        view = _view(report, detail, request=request, ascii_only=console.options.ascii_only)
        if len(console.render_lines(view, pad=False)) <= room:
            break
    show(console, view)
    for line in sbatch:  # flush left, because sbatch ignores an indented line
        console.print(line, soft_wrap=True)


def _view(report: Report, detail: _Detail, *, request: bool, ascii_only: bool) -> Group:
    grid = sections()
    if died := report.post_mortem:
        cause = Text(one_line(died.message, 3 * detail.longest_text), "bold red")
        grid.add_row("Ended", Group(cause, *filter(None, (last_moments(died), died.action))))
    grid.add_row("Verdict", verdict_text(report))
    if report.costs:
        grid.add_row("Could save", _cost_list(report, detail))
    add_troubles(grid, report, detail)
    if not report.findings:
        grid.add_row("Findings", "none")
    grid.add_row()
    _add_figures(grid, report, detail, ascii_only=ascii_only)
    if request:
        grid.add_row("For a paper", report.paper_paragraph)
        margin = [f"With a margin of {percent(report.request.margin_frac)}."]
        if notes := margin * bool(report.request.sbatch) + report.request.notes:
            grid.add_row("Next time", " ".join(notes))
    return Group(heading(report), "", grid)


def report_text(report: Report) -> str:
    text = io.StringIO()
    plain = Console(
        file=text, width=WIDEST, color_system=None, force_jupyter=False, markup=False, emoji=False
    )
    print_report(report, plain)
    return text.getvalue().rstrip()


def _add_figures(grid: Table, report: Report, detail: _Detail, *, ascii_only: bool) -> None:
    if time_parts(report):
        note = [Text(line, "dim") for line in [time_note(report)] if line]
        if detail.time_table:
            grid.add_row("Time", Group(_time_table(report, ascii_only=ascii_only), *note))
        else:
            shares = (f"{name} {percent(share)}" for name, _, share in _time_shares(report))
            grid.add_row("Time", Group(", ".join(shares), *note))
    for label, line in facts(report):
        if detail.facts or label == "Speed":
            grid.add_row(label, line)
    if report.batch_forecast and detail.asides:
        grid.add_row("", Text(" ".join(report.batch_forecast.assumptions), "dim"))
    if (settings := report.hyperparameters) and detail.asides:
        line = " ".join(f"{name}={setting_text(value)}" for name, value in settings.items())
        grid.add_row("Settings", one_line(line, 90))
    if len(report.per_rank) > 1 and detail.ranks:
        table = rank_table(report.per_rank, report, detail.ranks)
        grid.add_row("Ranks", Group(table, *_more(len(report.per_rank) - detail.ranks, "rank")))
    if tells_of_attempts(report):
        grid.add_row("Attempts", _attempt_table(report, detail.attempts))


def _cost_list(report: Report, detail: _Detail) -> Group:
    table = Table.grid(padding=(0, 2))
    table.add_column(justify="right", style="bold", no_wrap=True)
    table.add_column(justify="right", no_wrap=True)
    table.add_column(overflow="fold")
    for cost in report.costs[: detail.costs]:
        words = Text(cause_name(cost.cause))
        if place := cost_place(cost):
            words.append(", ").append(one_line(place, detail.longest_text), "cyan")
        if cost.action not in (report.advice or ""):
            words.append(f": {one_line(cost.action, detail.longest_text)}")
        table.add_row(percent(cost.frac), speedup_text(cost.speedup_if_fixed), words)
    note = [Text(line, "dim") for line in [costs_note(report)] if line]
    return Group(table, *_more(len(report.costs) - detail.costs, "cost"), *note)


def _attempt_table(report: Report, most: int) -> Group:
    table = Table(*ATTEMPT_HEADINGS, box=None, pad_edge=False, header_style="dim")
    shown = report.history[-most:] if most else []
    for attempt in shown:
        table.add_row(*attempt_cells(attempt))
    hidden = len(report.history) - len(shown)
    earlier = f" See --html for {plural(hidden, 'earlier attempt' if shown else 'attempt')}."
    words = (goodput_line(report) + earlier * (hidden > 0)).strip()
    return Group(*[table] * bool(shown), *[words] * bool(words))


def _time_shares(report: Report) -> list[tuple[str, float, float]]:
    wall_s = report.time.wall_s
    return [(name, s, s / wall_s if wall_s > 0 else 0.0) for name, s in time_parts(report)]


def _time_table(report: Report, *, ascii_only: bool) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column()
    table.add_column(justify="right", no_wrap=True)
    table.add_column(justify="right")
    table.add_column(style="cyan", no_wrap=True, overflow="crop")
    for name, seconds, share in _time_shares(report):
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
