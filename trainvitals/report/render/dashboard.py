"""One frame of `trainvitals top`: how the run is doing now."""

import math
import time
from collections.abc import Sequence

from msgspec.structs import replace
from rich.console import ConsoleOptions, Group, RenderableType
from rich.table import Table
from rich.text import Text

from trainvitals.report.aggregate.hardware import Hardware
from trainvitals.report.aggregate.history import History, ProcessAttempt
from trainvitals.report.aggregate.readings import average, summed
from trainvitals.report.aggregate.step_ledger import pooled
from trainvitals.report.render.sentences import VERDICT_NAMES, cause_name, cost_place, own_s
from trainvitals.report.render.text import (
    add_troubles,
    bar,
    heading,
    rank_table,
    sections,
    verdict_text,
)
from trainvitals.report.results import Cost, RankSummary, Report
from trainvitals.report.rules.analysis import analyse, summarise_rank
from trainvitals.report.rules.registry import rules
from trainvitals.report.units import ABSENT, duration, number, one_line, percent, plural, size

_SHOWN_ROWS = 8
_SHOWN_ROWS_OF_MANY = 3
_SHOWN_METRICS = 6
_MAP_ROWS = 4
_LABEL_CELLS = 12
_SPARK_CELLS = 40
_SLOW_FACTOR = 1.25
_SHOWN_COSTS = 3
_LEAST_COST_FRAC = 0.05


def frame(history: History, options: ConsoleOptions, unread: str | None = None) -> RenderableType:
    """`unread` says that only the latest events were read, and what becomes of the rest."""
    report = analyse(history)
    processes = history.last if report.status == "running" or unread else history.main
    grid = sections()
    if unread:
        title = Text.assemble((one_line(report.dir), "bold"), f"  {report.status}")
        grid.add_row("Lately", _recent_verdict(processes, report, unread))
        # Rules need the whole run. What a plugin recorded holds without it.
        recorded = [finding for finding in report.findings if finding.code not in rules()]
        report = replace(report, findings=recorded, post_mortem=None, straggler_rank=None)
    else:
        title = heading(report)
        _add_conclusions(grid, report)
    add_troubles(grid, report)
    grid.add_row()
    now = _now(processes, report) or _no_steps(processes, report, partial=bool(unread))
    grid.add_row("Now" if report.status == "running" else "At the end", now)
    if processes and (spark := _sparkline(processes[0], ascii_only=options.ascii_only)):
        span = f"the last {duration(processes[0].wall_s)}" if unread else "this attempt"
        grid.add_row("Speed", Text.assemble((spark, "cyan"), (f" over {span}", "dim")))
    if report.metrics:
        grid.add_row("Metrics", _metrics(report))
    hardware = Hardware(history)
    if hosts := _hosts(hardware):
        grid.add_row("Host", hosts)
    if hardware.current_gpus:
        grid.add_row("GPUs", _gpus(hardware, ascii_only=options.ascii_only))
    if len(report.per_rank) > 1:
        present = {
            process.rank: summarise_rank(process, process.steps.lately()) for process in processes
        }
        ranks = [present.get(rank.rank, rank) for rank in report.per_rank]
        grid.add_row("Ranks", _ranks(ranks, report, options.max_width - _LABEL_CELLS))
    return Group(title, "", grid)


def _add_conclusions(grid: Table, report: Report) -> None:
    if report.post_mortem:
        grid.add_row("Ended", Text(one_line(report.post_mortem.message), "bold red"))
    grid.add_row("Verdict", verdict_text(report))
    if costs := [cost for cost in report.costs if cost.frac >= _LEAST_COST_FRAC][:_SHOWN_COSTS]:
        grid.add_row("Costs", "; ".join(map(_brief_cost, costs)))


def _brief_cost(cost: Cost) -> str:
    place = one_line(cost_place(cost), 50)
    return f"{percent(cost.frac)} {cause_name(cost.cause)}" + f" ({place})" * bool(place)


def _recent_verdict(processes: Sequence[ProcessAttempt], report: Report, unread: str) -> Text:
    text = Text()
    if report.verdict != "inconclusive" and processes and processes[0].trained:
        text.append(VERDICT_NAMES[report.verdict], "bold")
        text.append(f", by the last {duration(processes[0].wall_s)} alone. ")
    return text.append(unread, "dim")


def _no_steps(processes: Sequence[ProcessAttempt], report: Report, *, partial: bool) -> str:
    if not partial:
        return "no steps yet" if report.status == "running" else "no steps"
    window = f"last {duration(processes[0].wall_s)}" if processes else "latest events"
    return f"no steps in the {window}"


def _now(processes: Sequence[ProcessAttempt], report: Report) -> str:
    last = processes[0].steps.last if processes else None
    if last is None:
        return ""
    parts = [f"{last.stage} step {last.step}"]
    if last.epoch is not None:
        parts.append(f"epoch {last.epoch}")
    blocks = [process.steps.lately() for process in processes]
    lately = pooled(blocks)
    if rate := summed(block.samples_per_s for block in blocks):
        parts.append(f"{number(rate)} samples/s")
    if lately.step_s is not None:
        parts.append(f"{duration(lately.step_s)} a step")
    if lately.shown_wait_frac is not None:
        parts.append(f"data wait {percent(lately.shown_wait_frac)}")
    if lately.gpu_idle_frac is not None:
        parts.append(f"GPU idle {percent(lately.gpu_idle_frac)}")
    if report.status == "running":
        parts.append(f"last step {duration(max(round(time.time() - last.time, 1), 0))} ago")
    return ", ".join(parts)


def _sparkline(process: ProcessAttempt, *, ascii_only: bool) -> str:
    blocks = list(process.steps.blocks.values())
    width = math.ceil(len(blocks) / _SPARK_CELLS) or 1
    cells = [pooled(blocks[at : at + width]) for at in range(0, len(blocks), width)]
    rates = [cell.batches / cell.total_s for cell in cells]
    levels = "_.-=#" if ascii_only else "▁▂▃▄▅▆▇█"
    return "".join(levels[round(rate / max(rates) * (len(levels) - 1))] for rate in rates)


def _metrics(report: Report) -> str:
    return ", ".join(
        f"{one_line(name, 30)} "
        + (f"{value:.4g}" if isinstance(value, float) else one_line(str(value), 20))
        for name, value in list(report.metrics.items())[:_SHOWN_METRICS]
    )


def _hosts(hardware: Hardware) -> str:
    measured = [(node, memory) for node in hardware.polled_nodes if (memory := node.memory())]
    if not measured:
        return ""
    node, memory = max(measured, key=lambda pair: pair[1].full_frac)
    line = f"memory {size(memory.last_bytes)} of {size(memory.limit_bytes)}"
    if (
        cpus := summed(process.host_readings.cpus_used.last for process in node.processes)
    ) is not None:
        line = f"{cpus:.1f} of {number(node.cpus_allowed)} CPUs, {line}"
    if len(measured) > 1:
        line += f" on {one_line(node.host or '?', 40)}, the fullest of {len(measured)} nodes"
    return line


def _table(*names: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for name in names:
        table.add_column(name, justify="right", no_wrap=True)
    return table


def _gpus(hardware: Hardware, *, ascii_only: bool) -> RenderableType:
    polls = [(gpu.host, gpu.readings[-1].last) for gpu in hardware.current_gpus]
    several_hosts = len({host for host, _ in polls}) > 1
    above = []
    if len(polls) > _SHOWN_ROWS:
        util_pct = average(poll.util_pct for _, poll in polls)
        busy = "" if util_pct is None else f", {util_pct:.0f}% utilisation"
        above.append(f"{plural(len(polls), 'GPU')}{busy}; the least busy:")
        polls = sorted(polls, key=lambda pair: pair[1].util_pct or 0)[:_SHOWN_ROWS_OF_MANY]
    table = _table("GPU", "utilisation", "memory", "power", "temp")
    for host, poll in polls:
        util = ABSENT
        if poll.util_pct is not None:
            util = f"{bar(poll.util_pct / 100, 10, ascii_only=ascii_only)} {poll.util_pct:3.0f}%"
        table.add_row(
            f"{one_line(host or '?', 16)}:{poll.index}" if several_hosts else str(poll.index),
            util,
            f"{size(poll.memory_used_bytes)} of {size(poll.memory_total_bytes)}",
            ABSENT if poll.power_w is None else f"{poll.power_w:.0f} W",
            ABSENT if poll.temperature_c is None else f"{poll.temperature_c:.0f} C",
        )
    return Group(*above, table)


def _ranks(ranks: Sequence[RankSummary], report: Report, cells: int) -> RenderableType:
    many = len(ranks) > _SHOWN_ROWS
    table = rank_table(ranks, report, _SHOWN_ROWS_OF_MANY if many else _SHOWN_ROWS)
    return Group(_rank_map(ranks, report, cells), table) if many else table


def _rank_map(ranks: Sequence[RankSummary], report: Report, cells: int) -> Text:
    """Every rank in a few lines. A cell shows the worst of the ranks that it stands for."""
    columns = 1 << max(cells.bit_length() - 1, 3)
    each = math.ceil(len(ranks) / (columns * _MAP_ROWS))
    usual_s = sorted(map(own_s, ranks))[len(ranks) // 2]
    text = Text()
    for cell, first in enumerate(range(0, len(ranks), each)):
        group = ranks[first : first + each]
        if cell and cell % columns == 0:
            text.append("\n")
        if any(rank.status not in (report.status, "completed") for rank in group):
            text.append("X", "bold red")
        elif any(
            rank.rank == report.straggler_rank or own_s(rank) > usual_s * _SLOW_FACTOR
            for rank in group
        ):
            text.append("S", "bold yellow")
        else:
            text.append(".", "green")
    return text.append(
        f"\n{plural(each, 'rank')} a cell: . well, S slow, X stopped or missing", "dim"
    )
