"""A report's figures as short lines of plain text, shared by every view."""

from collections import Counter
from collections.abc import Sequence
from pathlib import PureWindowsPath

from trainvitals.pipeline.events import Scalar
from trainvitals.pipeline.figures import figures_of
from trainvitals.report.aggregate.readings import average, highest
from trainvitals.report.results import (
    AttemptSummary,
    BatchForecast,
    Cost,
    Finding,
    Goodput,
    MemoryTrend,
    ModelSize,
    PostMortem,
    RankSummary,
    Report,
    StepTime,
    TimeSpent,
    Verdict,
)
from trainvitals.report.rules.registry import rules
from trainvitals.report.units import (
    ABSENT,
    duration,
    energy,
    number,
    one_line,
    percent,
    plural,
    quantity,
    size,
    spelled,
)

VERDICT_NAMES: dict[Verdict, str] = {
    "input_bound": "Input-bound",
    "compute_bound": "Compute-bound",
    "host_bound": "Host-bound",
    "overhead_bound": "Overhead-bound",
    "straggler": "Straggler",
    "inconclusive": "Inconclusive",
}


def status_line(report: Report) -> str:
    parts = [report.status, duration(report.time.wall_s)]
    if report.last_step is not None:
        parts.append(f"last step {report.last_step}")
    if report.ranks and report.ranks > 1:
        parts.append(plural(report.ranks, "rank"))
    if report.attempts > 1:
        parts.append(plural(report.attempts, "attempt"))
    return ", ".join(parts)


def finding_title(finding: Finding) -> str:
    """A rule's title or, for a plugin's finding, its code as words."""
    if rule := rules().get(finding.code):
        return rule.title
    words = one_line(finding.code, 60).replace("_", " ")
    return words[:1].upper() + words[1:]


def untold_findings(report: Report) -> list[Finding]:
    """The findings that the verdict has not already told."""
    return [finding for finding in report.findings if finding.message != report.summary]


def cause_name(cause: str) -> str:
    return one_line(cause, 30).replace("_", " ").replace("startup", "start-up")


def cost_place(cost: Cost) -> str:
    """Such as "data.py:88 in decode_jpeg", or "14 pauses of 310 ms"; empty if neither is known."""
    parts = [cost.detail] if cost.detail else []
    if where := cost.where:
        place = f"{PureWindowsPath(where.file).name}:{where.line}"  # it splits at either slash
        told = where.function in (cost.detail or "")
        parts.insert(0, place if told else f"{place} in {where.function}")
    return one_line(", ".join(parts), 200)


def speedup_text(speedup: float) -> str:
    return f"{speedup:.2f}x" if speedup < 1.095 else f"{speedup:.1f}x"


def cost_line(cost: Cost) -> str:
    """Such as "Could save 41% (1.7x): loader, data.py:88 in decode_jpeg. Try num_workers=6."."""
    what = ", ".join(filter(None, (cause_name(cost.cause), cost_place(cost))))
    action = one_line(cost.action, 400).rstrip(".")
    return (
        f"Could save {percent(cost.frac)} ({speedup_text(cost.speedup_if_fixed)}): {what}. "
        f"{action[:1].upper()}{action[1:]}."
    )


def costs_note(report: Report) -> str:
    """Says what the costs are shares of, where that is not the verdict's steady training."""
    causes = {cost.cause for cost in report.costs}
    validated = (report.time.validation_s or 0.0) > report.time.wall_s / 100
    if not causes - {"startup"} or not (validated or "startup" in causes):
        return ""
    note = "Shares of the time after start-up" + ", validation included" * validated
    return note + "; start-up's is of the whole run" * ("startup" in causes) + "."


def time_note(report: Report) -> str:
    """Says why the table of time gives another share for the data wait than the lines above it."""
    time, steady = report.time, report.data_wait_frac
    if steady is None or time.data_wait_s is None or time.wall_s <= 0:
        return ""
    quoted = [steady, *(cost.frac for cost in report.costs if cost.cause == "loader")]
    quoted += [1 - 1 / report.speedup_if_fed] if report.speedup_if_fed else []
    if set(map(percent, quoted)) == {percent(time.data_wait_s / time.wall_s)}:
        return ""
    basis = f"Shares of {'all attempts' if report.attempts > 1 else 'the whole run'}"
    basis += ", averaged over ranks" * ((report.ranks or 1) > 1)
    if report.gpu_idle_frac is None:
        return f"{basis}. Of steady training alone, data wait is {percent(steady)}."
    return (
        f"{basis}, by the GPU's clock. In steady training the host waits for data "
        f"{percent(steady)} of the time, which costs nothing while the GPU has work."
    )


def tells_of_attempts(report: Report) -> bool:
    """One attempt outside a scheduler says nothing that the heading does not."""
    return len(report.history) > 1 or any(attempt.job_id for attempt in report.history)


ATTEMPT_HEADINGS = ("attempt", "job", "hosts", "steps", "time", "ending")


def attempt_cells(attempt: AttemptSummary) -> list[str]:
    hosts = one_line(attempt.hosts[0], 24) if attempt.hosts else ABSENT
    if len(attempt.hosts) > 1:
        hosts += f" +{len(attempt.hosts) - 1}"
    first, last = attempt.first_step, attempt.last_step
    telling = attempt.cause not in (None, "unknown", "signal", "time_limit")
    ending = attempt.ending + f" ({attempt.cause})" * telling
    return [
        ABSENT if attempt.attempt is None else str(attempt.attempt),
        one_line(attempt.job_id or ABSENT, 20),
        hosts,
        ABSENT if first is None or last is None else f"{first} to {last}",
        duration(attempt.seconds),
        ending.replace("_", " "),
    ]


def goodput_line(report: Report) -> str:
    if report.goodput_frac is None:
        return ""
    line = f"Goodput: {percent(report.goodput_frac)} of the time went to steps that were kept"
    spent = report.goodput
    if spent is None or spent.allocated_s <= 0:
        return f"{line}."
    rest = [
        f"{percent(share)} to {figure.label}"
        for name, figure in figures_of(Goodput).items()
        if figure.adds == "part"
        and name != "kept_s"
        and (share := (getattr(spent, name) or 0.0) / spent.allocated_s) >= 0.005
    ]
    return ", ".join([line, *rest]) + "."


def setting_text(value: Scalar, longest: int = 40) -> str:
    return f"{value:.6g}" if isinstance(value, float) else one_line(str(value), longest)


def time_parts(report: Report) -> list[tuple[str, float]]:
    return [
        (figure.label, seconds)
        for name, figure in figures_of(TimeSpent).items()
        if figure.adds == "part" and (seconds := getattr(report.time, name)) is not None
    ]


def rank_headings() -> list[str]:
    return ["rank", "host", "status", *(f.label for f in figures_of(RankSummary).values())]


def rank_cells(rank: RankSummary) -> list[str]:
    figures = (spelled(getattr(rank, name), f.unit) for name, f in figures_of(RankSummary).items())
    return [str(rank.rank), one_line(rank.host or ABSENT, 24), rank.status, *figures]


def pace_line(samples_per_s: float | None, step_time: StepTime | None) -> str:
    if step_time is None:
        return ""
    rate = f"{number(samples_per_s)} samples/s; " if samples_per_s else ""
    return (
        f"{rate}step {duration(step_time.p50_s)} median, {duration(step_time.p90_s)} p90, "
        f"{duration(step_time.p99_s)} p99"
    )


def forecast_line(forecast: BatchForecast) -> str:
    return (
        f"An estimated batch of up to {forecast.max_batch_size} should fit "
        f"(now {forecast.batch_size}): "
        f"{size(forecast.fixed_bytes)} fixed and {size(forecast.per_sample_bytes)} a sample, "
        f"in {size(forecast.capacity_bytes)}."
    )


def facts(report: Report) -> list[tuple[str, str]]:
    """Labelled lines on speed, hardware and model, for those that were measured."""
    lines = {
        "Speed": pace_line(report.samples_per_s, report.step_time),
        "Tokens": _token_line(report),
        "GPU": _gpu_line(report),
        "Host": _host_line(report),
        "Model": _model_line(report.model) if report.model else "",
        "Batch": forecast_line(report.batch_forecast) if report.batch_forecast else "",
    }
    return [(label, line) for label, line in lines.items() if line]


def _token_line(report: Report) -> str:
    parts = [] if report.tokens_per_s is None else [f"{number(report.tokens_per_s)} tokens/s"]
    if report.padding_frac is not None:
        parts.append(f"{percent(report.padding_frac)} padding")
    return "; ".join(parts)


def _gpu_line(report: Report) -> str:
    use = []
    if report.gpu_busy_frac is not None:
        use.append(f"busy {percent(report.gpu_busy_frac)} of training")
    elif report.gpu_idle_frac is not None:
        use.append(f"idle {percent(report.gpu_idle_frac)} of training")
    if report.mfu is not None:
        use.append(f"MFU {percent(report.mfu)}")
    if not report.gpus:
        return "; ".join(use)
    names = Counter(one_line(gpu.name or "GPU", 60) for gpu in report.gpus)
    parts = [", ".join(f"{count} x {name}" for name, count in names.items())]
    if (util_pct := average(gpu.util_pct for gpu in report.gpus)) is not None:
        parts.append(f"{util_pct:.0f}% utilisation")
    parts += use
    fullest = max(report.gpus, key=lambda gpu: gpu.peak_memory_bytes or 0)
    if fullest.peak_memory_bytes is not None:
        parts.append(f"peak {_out_of(fullest.peak_memory_bytes, fullest.memory_total_bytes)}")
    if report.energy_j is not None:
        parts.append(energy(report.energy_j))
    return "; ".join(parts)


def _host_line(report: Report) -> str:
    parts = []
    if (used := highest(host.cpus_used for host in report.hosts)) is not None:
        allowed = highest(host.cpus_allowed for host in report.hosts)
        parts.append(f"{used:.1f}{f' of {number(allowed)}' if allowed else ''} CPUs used")
    fullest = max(report.hosts, key=lambda host: host.peak_memory_bytes or 0, default=None)
    if fullest and fullest.peak_memory_bytes is not None:
        parts.append(f"peak {_out_of(fullest.peak_memory_bytes, fullest.memory_limit_bytes)}")
    busiest = f" (the most of {len(report.hosts)} nodes)" if len(report.hosts) > 1 else ""
    return "; ".join(parts) + busiest if parts else ""


def _model_line(model: ModelSize) -> str:
    sizes = {
        "weights": model.parameter_bytes,
        "gradients": model.gradient_bytes,
        "optimizer": model.optimizer_bytes,
    }
    parts = [f"{quantity(model.parameters)} parameters"] if model.parameters is not None else []
    parts += [f"{name} {size(count)}" for name, count in sizes.items() if count]
    if model.sharding and model.held_bytes:
        parts.append(f"{size(model.held_bytes)} in all {one_line(model.sharding, 30)} shards")
    return "; ".join(parts)


def _out_of(used: float, limit: float | None) -> str:
    return size(used) + (f" of {size(limit)}" if limit else "")


def last_moments(post_mortem: PostMortem) -> str:
    parts = (
        [] if post_mortem.last_step is None else [f"Last recorded step {post_mortem.last_step}."]
    )
    for name, trend in (("Host", post_mortem.host_memory), ("GPU", post_mortem.gpu_memory)):
        if trend:
            parts.append(f"{name} memory {_trend(trend)}.")
    return " ".join(parts)


def _trend(trend: MemoryTrend) -> str:
    rate = trend.growth_bytes_per_s
    course = f"climbing by {size(rate * 60)} a minute" if rate else "with no steady climb"
    return f"{_out_of(trend.last_bytes, trend.limit_bytes)}, {course}"


def own_s(rank: RankSummary) -> float:
    """The part of a step in which a rank waits for no other."""
    return (rank.data_wait_s or 0.0) + (rank.compute_s or 0.0) - (rank.backward_s or 0.0)


def noteworthy_ranks(ranks: Sequence[RankSummary], report: Report, most: int) -> list[RankSummary]:
    """All of a few ranks; of many, those that findings name, the stopped and the slowest."""
    if len(ranks) <= most:
        return list(ranks)
    named = {finding.evidence.get("rank") for finding in report.findings}
    return sorted(
        ranks, key=lambda rank: (rank.rank not in named, rank.status == report.status, -own_s(rank))
    )[:most]
