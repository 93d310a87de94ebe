"""A report as one HTML file that needs nothing else."""

from pathlib import Path

from trainvitals.report.aggregate.history import History
from trainvitals.report.read.reader import OnProgress
from trainvitals.report.render.page.charts import draw
from trainvitals.report.render.page.drawing import Drawing
from trainvitals.report.render.page.focus import Focus, point_out
from trainvitals.report.render.page.markup import (
    card,
    check_destination,
    definitions,
    paragraph,
    save,
    show_button,
    table,
    text,
    whole_page,
    with_code,
)
from trainvitals.report.render.page.timeline import MOST_METRIC_CHARTS, Timeline, metric_names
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
)
from trainvitals.report.results import Finding, Report
from trainvitals.report.units import ABSENT, duration, energy, number, percent, plural

__all__ = ["check_destination", "render_page", "write_page"]

_SHOWN_RANKS = 8
_SHOWN_SLOW_STEPS = 5
_SLOW_STEP_TIMES = 3  # the median
_FEW_SETTINGS = 12
_TONES = {"compute_bound": "good", "inconclusive": "info"}
_DEATHS = {
    "exception": "Failed",
    "cuda_out_of_memory": "Out of GPU memory",
    "host_out_of_memory": "Out of host memory",
    "time_limit": "Out of time",
    "signal": "Stopped by a signal",
    "hang": "Hung",
}
_DEATH_CHARTS = {"cuda_out_of_memory": "gpu:memory_used_bytes", "host_out_of_memory": "host:memory"}


def write_page(
    path: Path, report: Report, history: History | None, progress: OnProgress | None = None
) -> None:
    save(path, render_page(report, history, progress))


def render_page(report: Report, history: History | None, progress: OnProgress | None = None) -> str:
    """A report that was not made from a run directory has no history, and so no charts."""
    drawing, focuses = Drawing(), [Focus(None, None)] * len(report.findings)
    if history is not None:
        metrics = metric_names(report)[:MOST_METRIC_CHARTS]
        timeline = Timeline(report, history, metrics)
        timeline.read(progress)
        drawing = draw(report, timeline, metrics)
        focuses = [point_out(finding, report, timeline, drawing) for finding in report.findings]
    findings = list(zip(report.findings, focuses, strict=True))
    above = [
        _death(report, drawing),
        _verdict(report, [focus for found, focus in findings if found.message == report.summary]),
        _costs(report),
        *(_finding(found, focus) for found, focus in findings if found.message != report.summary),
        card("unread", "Not everything was read", "".join(map(paragraph, report.problems))),
        _tiles(report),
        _time_bar(report),
    ]
    below = [
        _slow_steps(report, drawing),
        _attempts(report),
        _ranks(report),
        _details(report),
        _settings(report),
        _request(report),
        card("paper", "For a paper", paragraph(report.paper_paragraph)),
    ]
    return whole_page(
        title=f"{report.dir}: {_headline(report)}",
        subject=report.dir,
        status=status_line(report),
        above="".join(above),
        drawing=drawing,
        below="".join(below),
    )


def _headline(report: Report) -> str:
    if not (died := report.post_mortem):
        return VERDICT_NAMES[report.verdict]
    # A headline has no room for a doubt, so only a certain cause is named in it.
    named = _DEATHS.get(died.cause) if died.certainty == "certain" else None
    return named or report.status.capitalize()


def _death(report: Report, drawing: Drawing) -> str:
    if not (died := report.post_mortem):
        return ""
    chart = next((c for c in drawing.charts if c.id == _DEATH_CHARTS.get(died.cause)), None)
    if chart is not None:
        chart.findings.append(f"{_DEATHS[died.cause]} ({died.certainty})")
    ended = max((attempt.end for attempt in drawing.attempts), default=None)
    button = show_button("Show its last moment", chart.id if chart else None, ended)
    return (
        f'<section id="post-mortem" class="card critical"><h1>{_headline(report)}</h1>'
        f"{paragraph(died.message, 'lead')}{paragraph(last_moments(died))}"
        f"{paragraph(died.action)}{button if drawing.charts else ''}</section>"
    )


def _show(focus: Focus) -> str:
    return show_button("Show the chart" if focus.time is None else "Show when", *focus)


def _verdict(report: Report, focuses: list[Focus]) -> str:
    name = VERDICT_NAMES[report.verdict]
    tone, heading, kind = _TONES.get(report.verdict, "warning"), f"<h1>{name}</h1>", "lead"
    if report.post_mortem:
        tone, heading, kind = "info", f"<h2>Until then: {name.lower()}</h2>", ""
    return (
        f'<section id="verdict" class="card {tone}">{heading}{paragraph(report.summary, kind)}'
        f"{paragraph(report.advice)}{''.join(map(_show, focuses[:1]))}</section>"
    )


def _costs(report: Report) -> str:
    rows = [
        (
            f'<b>{percent(cost.frac)}</b><i class="share" style="--share:{cost.frac:.3f}"></i>',
            speedup_text(cost.speedup_if_fixed),
            text(cause_name(cost.cause)),
            f'<span title="{text(cost.where.file if cost.where else "")}">'
            f"{text(cost_place(cost))}</span>",
            with_code(cost.action),
        )
        for cost in report.costs
    ]
    headings = ("share", "speed-up", "cause", "where", "what to do")
    body = table(headings, rows, "words") + paragraph(costs_note(report), "aside")
    return card("costs", "Could save", body if rows else "")


def _finding(finding: Finding, focus: Focus) -> str:
    evidence = "\n".join(
        f"{name}: {f'{value:.4g}' if isinstance(value, float) else value}"
        for name, value in {"code": finding.code, **finding.evidence}.items()
    )
    return (
        f'<section class="card finding {finding.severity}"><h2>{text(finding_title(finding))}</h2>'
        f"{paragraph(finding.message)}{paragraph(finding.action)}{_show(focus)}"
        f"<details><summary>Evidence</summary><pre>{text(evidence)}</pre></details></section>"
    )


def _tiles(report: Report) -> str:
    speedup, busy = report.speedup_if_fed, report.gpu_busy_frac
    on_gpu = report.gpu_idle_frac is not None
    tiles = {
        "samples a second": number(report.samples_per_s),
        "tokens a second": number(report.tokens_per_s),
        "median step": duration(report.step_time.p50_s if report.step_time else None),
        "host's data wait in training" if on_gpu else "data wait in training": percent(
            report.data_wait_frac
        ),
        "GPU busy": percent(busy),
        "GPU idle": percent(report.gpu_idle_frac if busy is None else None),
        "speed-up if fed": speedup_text(speedup) if speedup and speedup >= 1.05 else ABSENT,
        "MFU": percent(report.mfu),
        "padding": percent(report.padding_frac),
        "goodput": percent(report.goodput_frac if len(report.history) > 1 else None),
        "largest batch, estimated": number(report.max_batch_size),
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
    body = f'<div class="bar">{bar}</div><ul class="legend">{legend}</ul>'
    return card("time", "Where the time went", body + paragraph(time_note(report), "aside"))


def _slow_steps(report: Report, drawing: Drawing) -> str:
    usual_s = report.step_time.p50_s if report.step_time else 0.0
    slow = [batch for batch in drawing.batches if (batch[2] or 0) > usual_s * _SLOW_STEP_TIMES > 0]
    slow = sorted(slow, key=lambda batch: -(batch[2] or 0))[:_SHOWN_SLOW_STEPS]
    measured = [i for i in range(len(drawing.batch_parts)) if any(batch[3 + i] for batch in slow)]
    rows = [
        [
            show_button(str(step), "step_time", end),
            duration(end),
            duration(length),
            *(duration(parts[index]) for index in measured),
        ]
        for end, step, length, *parts in slow
    ]
    headings = ["step", "ended at", "took", *(drawing.batch_parts[index] for index in measured)]
    return card("slow-steps", "The longest steps", table(headings, rows) if rows else "")


def _attempts(report: Report) -> str:
    if not tells_of_attempts(report):
        return ""
    rows = [list(map(text, attempt_cells(attempt))) for attempt in report.history]
    body = table(ATTEMPT_HEADINGS, rows) + paragraph(goodput_line(report))
    return card("attempts", plural(len(rows), "attempt"), body)


def _ranks(report: Report) -> str:
    if len(report.per_rank) < 2:
        return ""
    shown = noteworthy_ranks(report.per_rank, report, _SHOWN_RANKS)
    title = plural(len(report.per_rank), "rank")
    if len(report.per_rank) > _SHOWN_RANKS:
        title += ": the stopped and the slowest"
    rows = [list(map(text, rank_cells(rank))) for rank in shown]
    return card("ranks", title, table(rank_headings(), rows))


def _details(report: Report) -> str:
    rows = facts(report)
    if report.batch_forecast:
        rows.append(("Assuming", " ".join(report.batch_forecast.assumptions)))
    if report.mfu is None and report.mfu_note:
        rows.append(("MFU", report.mfu_note))
    if len(metric_names(report)) > MOST_METRIC_CHARTS:
        rows.append(("Metrics", f"Only the first {MOST_METRIC_CHARTS} are charted."))
    return card("facts", "The run", definitions(rows))


def _settings(report: Report) -> str:
    settings = report.hyperparameters
    body = definitions((name, setting_text(value, 200)) for name, value in settings.items())
    if len(settings) > _FEW_SETTINGS:
        body = f"<details><summary>{plural(len(settings), 'setting')}</summary>{body}</details>"
    return card("settings", "Hyperparameters", body)


def _request(report: Report) -> str:
    request, body = report.request, ""
    if request.sbatch:
        script = text("\n".join(request.sbatch))
        body = f"<pre>{script}</pre><p>With a margin of {percent(request.margin_frac)}.</p>"
    return card("request", "What to request next time", body + paragraph(" ".join(request.notes)))
