"""The time spent waiting for batches, and the line that makes them slow."""

from collections.abc import Iterator, Sequence

from trainvitals.pipeline.events import CostEvent, LoaderEvent
from trainvitals.report.aggregate.step_ledger import Block
from trainvitals.report.results import Where
from trainvitals.report.rules.costs.places import sampled, seconds_of, slowest_line
from trainvitals.report.rules.costs.registry import Saving, cost
from trainvitals.report.rules.costs.window import evaluation_of, ranks_of, totals_of
from trainvitals.report.rules.costs.worth import interrupting_s, unclaimed_idle_s
from trainvitals.report.rules.findings import waiting
from trainvitals.report.rules.loader_advice import advise
from trainvitals.report.rules.summary import RunSummary

_EVALUATION = {"val": "validation", "test": "test", "predict": "prediction"}


@cost
def loader(run: RunSummary, earlier: Sequence[Saving]) -> Iterator[Saving]:
    pace, first = run.pace, run.history.main[0]
    if waiting.can_tell(run):
        yield Saving(
            waiting.starved_frac(run) * pace.seconds - interrupting_s(run, "data_wait"),
            waiting.loader_advice(run, first, pace.all).text,
            _slowest_line(_timed(run, "train"), pace.all, first.loader),
        )
    # A DataLoader that nobody told the Recorder of is seen only in the samples.
    unseen = [total for total in totals_of(run, "loader") if not (total.inside or total.name)]
    yield Saving(
        min(seconds_of(unseen), unclaimed_idle_s(run, earlier)),
        "Give this DataLoader more workers. Its settings were not recorded.",
        slowest_line([total for total in sampled(run, "loader") if not total.inside]),
    )


@cost
def validation_loader(run: RunSummary, earlier: Sequence[Saving]) -> Iterator[Saving]:
    for stage, label in _EVALUATION.items():
        blocks = [(evaluation_of(rank, stage), rank) for rank in ranks_of(run)]
        block, rank = max(blocks, key=lambda pair: pair[0].wait_s, default=(Block(), []))
        if block.data_wait_frac is None or block.untimed_device:
            continue
        described = [each.costs.loaders[stage] for each in rank if stage in each.costs.loaders]
        settings = described[-1] if described else None
        node = waiting.node_of(run, rank[-1])
        yield Saving(
            block.starved_frac * block.total_s - interrupting_s(run, "data_wait", training=False),
            f"The {label} loader: {_continued(advise(block, settings, node).text)}",
            _slowest_line(_timed(run, stage), block, settings),
            None if stage == "val" else f"the {label} loader",
        )


def _timed(run: RunSummary, stage: str) -> list[CostEvent]:
    return [total for total in sampled(run, "loader") if total.inside and total.stage == stage]


def _slowest_line(
    totals: list[CostEvent], block: Block, loader: LoaderEvent | None
) -> Where | None:
    """No line is to blame where the wait is for workers to start, and they then keep up."""
    workers = loader.workers if loader else None
    if workers and block.epoch_wait_s > block.wait_s / 2:
        in_workers_s = seconds_of(total for total in totals if total.name)
        if in_workers_s < block.wait_s:
            return None
    return slowest_line(totals)


def _continued(sentence: str) -> str:
    return sentence[:1].lower() + sentence[1:]
