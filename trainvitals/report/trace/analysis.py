"""Puts a trace's answers together, as the usual report."""

import math
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from msgspec.structs import replace

from trainvitals.report.aggregate.history import History
from trainvitals.report.read.reader import OnProgress
from trainvitals.report.results import Finding, GpuUse, Report, Request, StepTime, TimeSpent
from trainvitals.report.rules.analysis import analyse
from trainvitals.report.trace.breakdown import Breakdown
from trainvitals.report.trace.intervals import running_total
from trainvitals.report.trace.judgement import costs_of, judge, speedup_if_fed
from trainvitals.report.trace.reader import read_trace
from trainvitals.report.trace.timeline import Timeline
from trainvitals.report.units import plural

_STUB_FRAC = 0.1  # of the operators' time in an average step


def report_on_trace(path: Path, progress: OnProgress | None = None) -> Report:
    timeline = read_trace(path, progress)
    parts = Breakdown(timeline)
    costs = costs_of(timeline, parts)
    judgement = judge(timeline, parts, costs)
    busy_frac = parts.busy_frac
    timed = busy_frac is not None or not timeline.machine_has_gpu
    findings = []
    if judgement.verdict == "input_bound":
        evidence = {"data_wait_frac": parts.fetching_s / parts.total_s}
        findings.append(
            Finding(
                code="starved",
                message=judgement.summary,
                action=judgement.advice,
                evidence={**evidence, "speedup_if_fed": speedup_if_fed(parts)},
            )
        )
    unreadable = timeline.unreadable_events
    return replace(
        analyse(History(path, [])),  # in which everything is unknown
        status="completed",
        verdict=judgement.verdict,
        summary=judgement.summary,
        advice=judgement.advice,
        ranks=timeline.world_size or 1,
        attempts=1,
        last_step=timeline.last_step,
        data_wait_frac=parts.fetching_s / parts.total_s if timeline.fetches else None,
        gpu_busy_frac=busy_frac,
        gpu_idle_frac=None if busy_frac is None else 1 - busy_frac,
        speedup_if_fed=speedup_if_fed(parts) if timed and timeline.fetches else None,
        num_workers=0 if timeline.loader_has_workers is False else None,
        advised_num_workers=judgement.advised_num_workers,
        findings=findings,
        post_mortem=None,
        costs=costs,
        time=_time_spent(timeline, parts) if timed else TimeSpent(wall_s=parts.total_s),
        step_time=_step_time(timeline),
        gpus=[_gpu(timeline, index) for index in parts.busy_s],
        request=Request(margin_frac=0.0, sbatch=[], notes=[]),
        paper_paragraph="",
        problems=[f"{plural(unreadable, 'event')} could not be read"] * bool(unreadable),
    )


def _time_spent(timeline: Timeline, parts: Breakdown) -> TimeSpent:
    wait_s = parts.lost_s("loader")
    if (busy_frac := parts.busy_frac) is None:
        compute_s = parts.total_s - sum(loss.seconds for loss in parts.losses.values())
    else:
        compute_s = busy_frac * parts.total_s
    return TimeSpent(
        wall_s=parts.total_s,
        data_wait_s=wait_s if timeline.fetches else None,
        compute_s=max(compute_s, 0.0),
        other_s=max(parts.total_s - wait_s - compute_s, 0.0),
    )


def _step_time(timeline: Timeline) -> StepTime | None:
    steps = timeline.steps or list(pairwise(end for _, end in timeline.optimizer_steps))
    ran_by = running_total(timeline.operators)
    work = [ran_by(end) - ran_by(start) for start, end in steps]
    # The `profiler.step()` after a loop's last batch opens a step in which nothing happens.
    if len(work) > 1 and work[-1] < fmean(work) * _STUB_FRAC:
        steps = steps[:-1]
    if not (times := sorted(end - start for start, end in steps)):
        return None
    p50_s, p90_s, p99_s = (times[math.ceil(len(times) * frac) - 1] for frac in (0.5, 0.9, 0.99))
    return StepTime(mean_s=fmean(times), p50_s=p50_s, p90_s=p90_s, p99_s=p99_s, max_s=times[-1])


def _gpu(timeline: Timeline, index: int) -> GpuUse:
    return GpuUse(
        host=timeline.host,
        index=index,
        uuid=None,
        name=timeline.gpu_names.get(index),
        util_pct=None,
        peak_memory_bytes=None,
        memory_total_bytes=timeline.gpu_bytes.get(index),
        power_w=None,
        peak_temperature_c=None,
    )
