"""Puts the answers together."""

from collections.abc import Sequence
from pathlib import Path

from trainvitals.pipeline.events import Scalar
from trainvitals.report.aggregate.history import (
    History,
    ProcessAttempt,
    tightest_forecast,
    world_size,
)
from trainvitals.report.aggregate.hyperparameters import hyperparameters
from trainvitals.report.aggregate.pace import Pace
from trainvitals.report.aggregate.readings import summed
from trainvitals.report.aggregate.step_ledger import Block
from trainvitals.report.aggregate.time_table import time_spent
from trainvitals.report.aggregate.work_rate import model_flops_use, padding_frac, tokens_per_s
from trainvitals.report.read.locate import find_run
from trainvitals.report.read.reader import OnProgress, read_history
from trainvitals.report.results import ModelSize, RankSummary, Report
from trainvitals.report.rules.costs.registry import all_costs
from trainvitals.report.rules.ending import MOST_RANKS, last_step
from trainvitals.report.rules.findings.losses import dropped_by_sink
from trainvitals.report.rules.paper import paper_paragraph
from trainvitals.report.rules.registry import all_findings
from trainvitals.report.rules.request import next_request
from trainvitals.report.rules.summary import RunSummary
from trainvitals.report.rules.verdict import judge


def analyse(history: History) -> Report:
    run = RunSummary(history)
    pace, hardware, ending = run.pace, run.hardware, run.ending
    judgement = judge(run)
    post_mortem = ending.post_mortem()
    forecast = tightest_forecast(history.main)
    model = _model_size(history.main)
    loader = history.main[0].loader if history.main else None
    time = time_spent(history)
    straggler = judgement.straggler
    dropped = dropped_by_sink(history)
    advised_workers = judgement.advised_num_workers
    mfu = model_flops_use(history.main, pace)
    return Report(
        dir=str(history.root),
        status=ending.status,
        verdict=judgement.verdict,
        summary=judgement.summary,
        advice=judgement.advice,
        ranks=pace.world_size or None,
        attempts=len(history.attempts)
        or max((len(f.processes) for f in history.folders), default=0),
        last_step=last_step(history),
        data_wait_frac=pace.all.data_wait_frac,
        gpu_idle_frac=pace.all.gpu_idle_frac,
        gpu_busy_frac=pace.all.gpu_busy_frac,
        speedup_if_fed=None if judgement.gpus_kept_busy else pace.speedup_if_fed,
        num_workers=loader.workers if loader else None,
        advised_num_workers=advised_workers,
        straggler_rank=straggler.process.rank if straggler else None,
        straggler_cause=straggler.cause if straggler and straggler.cause != "pauses" else None,
        batch_size=_batch_size(history.main),
        max_batch_size=forecast.max_batch_size if forecast else None,
        samples_per_s=pace.samples_per_s,
        gpu_hours=hardware.gpu_hours,
        energy_j=hardware.energy_j,
        dropped_events=dropped.total() if dropped else None,
        findings=all_findings(run),
        post_mortem=post_mortem,
        time=time,
        step_time=pace.step_time(),
        batch_forecast=forecast,
        model=model,
        gpus=[gpu.use() for gpu in hardware.gpus],
        hosts=hardware.hosts(),
        per_rank=_rank_summaries(history.main, pace),
        metrics={
            name: value
            for ranks in history.attempts
            for name, value in ranks[0].metrics.last.items()
        },
        request=next_request(history, hardware, ending.status, post_mortem, advised_workers),
        paper_paragraph=paper_paragraph(history, hardware, model, time.wall_s),
        problems=history.problems,
        costs=all_costs(run),
        tokens_per_s=tokens_per_s(pace),
        padding_frac=padding_frac(pace),
        history=run.attempts,
        goodput_frac=run.goodput.kept_s / run.goodput.allocated_s if run.goodput else None,
        goodput=run.goodput,
        mfu=mfu.frac,
        mfu_note=mfu.note,
        hyperparameters=_hyperparameters(history),
    )


def read_report(folder: Path, progress: OnProgress | None = None) -> Report:
    """The report on the run in or below `folder`."""
    return analyse(read_history(find_run(folder), progress))


def _hyperparameters(history: History) -> dict[str, Scalar]:
    for first in history.main or history.launches[-1:]:
        return hyperparameters(first.record.command if first.record else [], first.hyperparameters)
    return {}


def _batch_size(ranks: Sequence[ProcessAttempt]) -> int | None:
    if not ranks:
        return None
    if ranks[0].loader and ranks[0].loader.batch_size:
        return ranks[0].loader.batch_size
    return max((event.samples or 0 for event in ranks[0].steps.recent), default=0) or None


def _model_size(ranks: Sequence[ProcessAttempt]) -> ModelSize | None:
    shares = [process.model for process in ranks if process.model]
    if not shares:
        return None
    model = shares[0]
    held = summed(
        local_bytes
        for share in shares
        for local_bytes in (
            share.local_parameter_bytes,
            share.local_buffer_bytes,
            share.local_gradient_bytes,
            share.local_optimizer_bytes,
        )
    )
    return ModelSize(
        name=model.name,
        parameters=model.parameters,
        trainable_parameters=model.trainable_parameters,
        parameter_bytes=model.parameter_bytes,
        gradient_bytes=model.gradient_bytes,
        optimizer_bytes=model.optimizer_bytes,
        checkpoint_bytes=model.checkpoint_bytes,
        sharding=model.sharding,
        held_bytes=held if len(shares) == world_size(ranks) else None,
    )


def _rank_summaries(ranks: Sequence[ProcessAttempt], pace: Pace) -> list[RankSummary]:
    present = {process.rank: process for process in ranks}
    return [
        summarise_rank(present[rank], pace.by_rank.get(rank, Block()))
        if rank in present
        else RankSummary(rank=rank, status="missing")
        for rank in range(min(pace.world_size, MOST_RANKS))
    ]


def summarise_rank(process: ProcessAttempt, block: Block) -> RankSummary:
    wait_s, compute_s = block.parts()
    return RankSummary(
        rank=process.rank,
        host=process.host,
        status=process.status,
        last_step=process.last_step,
        samples_per_s=block.samples_per_s,
        step_s=block.step_s,
        data_wait_s=wait_s / block.batches if block.data_wait_frac is not None else None,
        compute_s=compute_s / block.batches if block.batches else None,
        backward_s=block.backward_per_batch_s,
    )
