"""What one process's events say about costs, beyond its training batches."""

from collections import defaultdict
from collections.abc import Sequence

from trainvitals.pipeline.events import CostEvent, LoaderEvent, StepEvent
from trainvitals.report.aggregate.gpu_time import batch_s
from trainvitals.report.aggregate.step_ledger import Block

_MOST_TOTALS = 4096


class CostLedger:
    """The latest of each running total, and the batches of the stages that do not train."""

    def __init__(self) -> None:
        self.evaluation: defaultdict[str, Block] = defaultdict(Block)  # by stage, after warm-up
        self.loaders: dict[str, LoaderEvent] = {}  # by stage
        self._totals: dict[tuple[object, ...], CostEvent] = {}
        self._before_training: defaultdict[str, Block] = defaultdict(Block)

    def totals(self, *causes: str) -> list[CostEvent]:
        return [total for total in self._totals.values() if total.cause in causes]

    def extend(self, events: Sequence[CostEvent]) -> None:
        for event in events:
            place = event.file, event.line, event.function
            key = event.cause, event.stage, event.name, event.inside, place, event.samples is None
            if event.seconds > 0 and (key in self._totals or len(self._totals) < _MOST_TOTALS):
                self._totals[key] = event

    def add_batches(self, events: Sequence[StepEvent], warm_since: float | None) -> None:
        """`warm_since` is None until training has begun, as it never does in a test."""
        if warm_since is None:
            self.evaluation = self._before_training
        elif self.evaluation is self._before_training:  # that was a sanity check, and start-up
            self.evaluation = defaultdict(Block)
        for event in [event for event in events if event.stage != "train"]:
            if warm_since is None or event.time > warm_since:
                self._add_evaluation(event, first=warm_since is None and not self.evaluation)

    def _add_evaluation(self, event: StepEvent, *, first: bool) -> None:
        block, wait_s = self.evaluation[event.stage], event.data_wait_s or 0.0
        wall_s = event.wall_s - (event.other_s or 0.0) if first else batch_s(event)  # less start-up
        block.batches += 1
        block.total_s += wall_s
        block.compute_s += event.compute_s or 0.0
        block.checkpoint_s += event.checkpoint_s or 0.0
        block.timed_waits += event.data_wait_s is not None
        block.wait_s += wait_s
        if event.batch == 0:
            block.epoch_wait_s += wait_s
        block.device = event.device
        block.gpu.extend([event])
