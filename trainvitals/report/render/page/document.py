"""A report as one HTML file that needs nothing else."""

import html
import os
import re
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from string import Template

import msgspec

from trainvitals.pipeline.faults import ConfigError, printable
from trainvitals.pipeline.rundir.layout import EVENTS_FILE, RECORD_FILE
from trainvitals.report.aggregate.history import History
from trainvitals.report.render.page.charts import MOST_METRIC_CHARTS, charts
from trainvitals.report.render.sentences import (
    VERDICT_NAMES,
    cost_line,
    facts,
    last_moments,
    noteworthy_ranks,
    rank_cells,
    rank_headings,
    status_line,
    time_parts,
)
from trainvitals.report.results import Finding, Report
from trainvitals.report.units import ABSENT, duration, energy, number, percent, plural

_SHOWN_RANKS = 8
_TONES = {"compute_bound": "good", "inconclusive": "info"}


def check_destination(path: Path) -> None:
    """Before a long read, rather than after it."""
    if os.path.isdir(path):
        raise ConfigError(f"--html {path} is a folder; name a file, such as {path / 'report.html'}")
    if not os.path.isdir(path.parent):
        raise ConfigError(f"--html {path}: the folder {path.parent} does not exist")
    if path.name in (EVENTS_FILE, RECORD_FILE):
        raise ConfigError(f"--html {path} would overwrite a run's record; choose another name")


def write_page(path: Path, report: Report, history: History | None) -> None:
    try:
        path.write_text(render_page(report, history), encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"--html {path} cannot be written: {error.strerror}") from None


def render_page(report: Report, history: History | None) -> str:
    data = msgspec.json.encode(charts(report, history) if history else []).decode()
    return Template(_asset("page.html")).substitute(
        title=_text(f"{report.dir}: {VERDICT_NAMES[report.verdict]}"),
        style=_asset("uPlot.min.css") + _asset("page.css"),
        folder=_text(report.dir),
        status=_text(status_line(report)),
        answers=_verdict(report)
        + _costs(report)
        + _findings(report)
        + _tiles(report)
        + _time_bar(report),
        details=_details(report) + _ranks(report) + _request(report),
        data=data.replace("<", "\\u003c"),  # so that no name can close the script element
        library=f"/*\n{_asset('uPlot.LICENSE')}*/\n{_asset('uPlot.iife.min.js')}",
        script=_asset("page.js"),
    )


def _asset(name: str) -> str:
    return (
        files("trainvitals.report.render.page").joinpath("assets").joinpath(name).read_text("utf-8")
    )


def _text(text: str) -> str:
    return html.escape(printable(text))


def _advice(text: str | None) -> str:
    return "<p>" + re.sub(r"`([^`]+)`", r"<code>\1</code>", _text(text)) + "</p>" if text else ""


def _verdict(report: Report) -> str:
    card = (
        f'<section id="verdict" class="card {_TONES.get(report.verdict, "warning")}">'
        f"<h1>{VERDICT_NAMES[report.verdict]}</h1>"
        f'<p class="lead">{_text(report.summary)}</p>{_advice(report.advice)}</section>'
    )
    if died := report.post_mortem:
        card += (
            f'<section id="post-mortem" class="card critical"><h2>How it ended</h2>'
            f'<p class="lead">{_text(died.message)}</p><p>{_text(last_moments(died))}</p>'
            f"{_advice(died.action)}</section>"
        )
    return card


def _costs(report: Report) -> str:
    lines = "".join(_advice(cost_line(cost)) for cost in report.costs)
    return f'<section id="costs" class="card">{lines}</section>' if lines else ""


def _finding(finding: Finding) -> str:
    evidence = "\n".join(
        f"{name}: {f'{value:.4g}' if isinstance(value, float) else value}"
        for name, value in finding.evidence.items()
    )
    return (
        f'<section class="card finding {finding.severity}"><h2>{_text(finding.code)}</h2>'
        f"<p>{_text(finding.message)}</p>{_advice(finding.action)}"
        f"<details><summary>Evidence</summary><pre>{_text(evidence)}</pre></details></section>"
    )


def _findings(report: Report) -> str:
    cards = [_finding(found) for found in report.findings if found.message != report.summary]
    if report.problems:
        lines = "".join(f"<p>{_text(problem)}</p>" for problem in report.problems)
        cards.append(
            f'<section class="card info"><h2>Not everything was read</h2>{lines}</section>'
        )
    return "".join(cards)


def _tiles(report: Report) -> str:
    speedup = report.speedup_if_fed
    tiles = {
        "samples a second": number(report.samples_per_s),
        "median step": duration(report.step_time.p50_s if report.step_time else None),
        "data wait": percent(report.data_wait_frac),
        "GPU idle": percent(report.gpu_idle_frac),
        "speed-up if fed": f"{speedup:.1f}&times;" if speedup else ABSENT,
        "largest batch": number(report.max_batch_size),
        "GPU energy": energy(report.energy_j),
    }
    cells = [f"<div><b>{value}</b>{name}</div>" for name, value in tiles.items() if value != ABSENT]
    return f'<section class="tiles">{"".join(cells)}</section>' if cells else ""


def _time_bar(report: Report) -> str:
    if not (parts := time_parts(report)) or report.time.wall_s <= 0:
        return ""
    bar = legend = ""
    for name, seconds in parts:
        share, tone = seconds / report.time.wall_s, name.replace(" ", "-")
        bar += f'<i class="{tone}" style="flex-grow:{share * 1000:.1f}"></i>'
        legend += (
            f'<li><i class="{tone}"></i>{name} <b>{percent(share)}</b> {duration(seconds)}</li>'
        )
    return (
        f'<section class="card"><h2>Where the time went</h2><div class="bar">{bar}</div>'
        f'<ul class="legend">{legend}</ul></section>'
    )


def _details(report: Report) -> str:
    rows = facts(report)
    if report.batch_forecast:
        rows.append(("Assuming", " ".join(report.batch_forecast.assumptions)))
    if len(report.metrics.keys() - {"epoch"}) > MOST_METRIC_CHARTS:
        rows.append(("Metrics", f"Only the first {MOST_METRIC_CHARTS} are charted."))
    items = "".join(f"<dt>{label}</dt><dd>{_text(line)}</dd>" for label, line in rows)
    return f'<section class="card"><h2>The run</h2><dl>{items}</dl></section>' if rows else ""


def _row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in cells) + "</tr>"


def _ranks(report: Report) -> str:
    if len(report.per_rank) < 2:
        return ""
    shown = noteworthy_ranks(report.per_rank, report, _SHOWN_RANKS)
    table = _row("th", rank_headings()) + "".join(_row("td", rank_cells(rank)) for rank in shown)
    title = plural(len(report.per_rank), "rank")
    if len(report.per_rank) > _SHOWN_RANKS:
        title += ": the stopped and the slowest"
    return f'<section id="ranks" class="card"><h2>{title}</h2><table>{table}</table></section>'


def _request(report: Report) -> str:
    if not report.paper_paragraph:  # as for a profiler trace
        return ""
    request = report.request
    lines = ""
    if request.sbatch:
        script = _text("\n".join(request.sbatch))
        lines = f"<pre>{script}</pre><p>With a margin of {percent(request.margin_frac)}.</p>"
    return (
        f'<section class="card"><h2>What to request next time</h2>{lines}'
        f"{_advice(' '.join(request.notes))}</section>"
        '<section class="card"><h2>For a paper</h2>'
        f"<p>{_text(report.paper_paragraph)}</p></section>"
    )
