"""Where the time went, and how fast steady training ran."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from trainvitals.report.aggregate.history import History, ProcessAttempt, world_size
from trainvitals.report.aggregate.readings import summed
from trainvitals.report.aggregate.step_ledger import Block, percentile, pooled
from trainvitals.report.results import StepTime, TimeSpent

FEWEST_BATCHES = 10
SHORTEST_S = 0.2
_LONGEST_LEAD_IN_S = 600.0  # a notebook's kernel may be days older than its run


class Pace:
    """Training after warm-up, in the attempts that are judged."""

    def __init__(self, history: History) -> None:
        self.world_size = world_size(history.main)
        self.by_rank: defaultdict[int, Block] = defaultdict(Block)
        self._step_times: Counter[int] = Counter()
        for ranks in history.judged:
            for stay in ranks:
                if stay.steps.blocks:
                    self.by_rank[stay.rank].absorb(stay.steps.steady())
                    self._step_times.update(stay.steps.step_times)
        self.all = pooled(self.by_rank.values())
        self.batches = max((block.batches for block in self.by_rank.values()), default=0)
        self.seconds = max((block.total_s for block in self.by_rank.values()), default=0.0)
        self.enough = self.batches >= FEWEST_BATCHES and self.seconds >= SHORTEST_S

    @property
    def samples_per_s(self) -> float | None:
        return summed(block.samples_per_s for block in self.by_rank.values())

    @property
    def speedup_if_fed(self) -> float | None:
        if not (self.enough and self.all.timed_waits):
            return None
        # Ranks move in step, so the one that waits longest holds up all of them.
        starved = max(block.starved_frac for block in self.by_rank.values())
        return 1 / (1 - starved) if starved < 1 else None

    def step_time(self) -> StepTime | None:
        if not self._step_times:
            return None
        p50_s, p90_s, p99_s = (
            min(percentile(self._step_times, fraction), self.all.longest_s)
            for fraction in (0.5, 0.9, 0.99)
        )
        return StepTime(
            mean_s=self.all.total_s / self.all.batches,
            p50_s=p50_s,
            p90_s=p90_s,
            p99_s=p99_s,
            max_s=self.all.longest_s,
        )


def time_spent(history: History) -> TimeSpent:
    if not any(stay.steps.last for stay in history.stays):
        return TimeSpent(wall_s=max(_ranks_s(history), _launchers_s(history)))
    means = [
        [fmean(column) for column in zip(*map(_parts, ranks), strict=True)]
        for ranks in history.attempts
    ]
    wall, startup, wait, compute, validation, checkpoint = map(sum, zip(*means, strict=True))
    blocks = [block for stay in history.stays for block in stay.steps.blocks.values()]
    return TimeSpent(
        wall_s=wall,
        startup_s=startup,
        data_wait_s=wait if any(block.timed_waits for block in blocks) else None,
        compute_s=compute if blocks else None,
        validation_s=validation or None,
        checkpoint_s=checkpoint or None,
        other_s=max(wall - startup - wait - compute - validation - checkpoint, 0.0),
    )


def _parts(stay: ProcessAttempt) -> Sequence[float]:
    steps = stay.steps
    training = pooled(steps.blocks.values())
    accounted = steps.startup_s + steps.evaluation_s + steps.checkpoint_s
    accounted += training.total_s - training.checkpoint_s
    return (
        max(stay.wall_s, accounted),
        steps.startup_s,
        training.wait_s,
        training.compute_s,
        steps.evaluation_s,
        steps.checkpoint_s,
    )


def _ranks_s(history: History) -> float:
    return sum(max(stay.wall_s for stay in ranks) for ranks in history.attempts)


def _launchers_s(history: History) -> float:
    """The time during which any launcher ran."""
    total, reached = 0.0, float("-inf")
    for stay in sorted(history.launches, key=lambda stay: stay.began):
        total += max(stay.latest - max(stay.began, reached), 0.0)
        reached = max(reached, stay.latest)
    return total


def job_s(history: History) -> float:
    """The time that a scheduler would count, imports before the agent started included."""
    lead_in_s = 0.0
    if history.attempts and (start := history.attempts[0][0].start) and start.process_start:
        lead_in_s = min(max(start.time - start.process_start, 0.0), _LONGEST_LEAD_IN_S)
    return max(_ranks_s(history) + lead_in_s, _launchers_s(history))
