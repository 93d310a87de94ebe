"""What every rule is given."""

from functools import cached_property

from trainvitals.report.aggregate.goodput import goodput
from trainvitals.report.aggregate.hardware import Hardware
from trainvitals.report.aggregate.history import History
from trainvitals.report.aggregate.pace import FEWEST_BATCHES, Pace
from trainvitals.report.results import AttemptSummary, Goodput
from trainvitals.report.rules.attempts import attempt_summaries
from trainvitals.report.rules.ending import Ending
from trainvitals.report.rules.stragglers import Laggard, find_laggard


class RunSummary:
    """A run's totals. Each part is worked out once, when a rule first asks for it."""

    def __init__(self, history: History) -> None:
        self.history = history

    @cached_property
    def pace(self) -> Pace:
        return Pace(self.history)

    @cached_property
    def hardware(self) -> Hardware:
        return Hardware(self.history)

    @cached_property
    def ending(self) -> Ending:
        return Ending.of_run(self.history)

    @cached_property
    def attempts(self) -> list[AttemptSummary]:
        return attempt_summaries(self.history, self.ending)

    @cached_property
    def goodput(self) -> Goodput | None:
        endings = {attempt.attempt: attempt.ending for attempt in self.attempts}
        return goodput(self.history, endings)

    @cached_property
    def laggard(self) -> Laggard | None:
        """A requeue may move the ranks to other nodes, so attempts are not pooled."""
        for ranks in reversed(self.history.judged):
            if any(process.steps.steady().batches >= FEWEST_BATCHES for process in ranks):
                return find_laggard(ranks)
        return None
