"""Charges every moment of a run to one part of one batch. It is fed readings and does no I/O."""

from trainvitals.pipeline.events import Stage


class BatchTimes:
    __slots__ = ("checkpoint", "compute", "other", "phase", "phases", "transfer", "wait")

    def __init__(self, wait: float, transfer: float | None, checkpoint: float | None) -> None:
        self.wait = wait
        self.transfer = transfer
        self.checkpoint = checkpoint
        self.compute = self.other = 0.0
        self.phase: str | None = "forward"
        self.phases: dict[str | None, float] = {}


class StepClock:
    def __init__(self, now: float) -> None:
        self.batch: BatchTimes | None = None
        self._charged_until = now
        self._waits: dict[Stage, float] = {}  # kept apart, so no stage pays for another's loader
        self._transfer: float | None = None
        self._checkpoint: float | None = None

    def waited(self, stage: Stage, seconds: float) -> None:
        """Time just spent blocked on a loader, before a batch or inside it."""
        self._charged_until += seconds
        if self.batch is not None:
            self.batch.wait += seconds
        else:
            self._waits[stage] = self._waits.get(stage, 0.0) + seconds

    def transferred(self, seconds: float) -> None:
        if self.batch is None:
            self._charged_until += seconds
            self._transfer = (self._transfer or 0.0) + seconds

    def checkpointed(self, seconds: float) -> None:
        self._checkpoint = (self._checkpoint or 0.0) + seconds
        if self.batch is not None:  # saved from inside a step, yet it is not compute
            self._charged_until += seconds
            self.batch.other += seconds
            self.batch.checkpoint = (self.batch.checkpoint or 0.0) + self._checkpoint
            self._checkpoint = None

    def begin(self, stage: Stage, now: float) -> BatchTimes:
        batch = BatchTimes(self._waits.pop(stage, 0.0), self._transfer, self._checkpoint)
        self._transfer = self._checkpoint = None
        self.resume(batch, now)
        return batch

    def resume(self, batch: BatchTimes, now: float) -> None:
        """Compute starts or goes on here; the time since the last reading was something else."""
        batch.other += self.overhead(now)
        self.batch = batch

    def switch(self, phase: str | None, now: float) -> None:
        batch = self.batch
        if batch is not None:
            elapsed, self._charged_until = now - self._charged_until, now
            batch.compute += elapsed
            batch.phases[batch.phase] = batch.phases.get(batch.phase, 0.0) + elapsed
            batch.phase = phase

    def pause(self, now: float) -> None:
        """Compute stops here: the batch is over, or a nested loop starts."""
        if self.batch is not None:
            self.switch(self.batch.phase, now)
            self.batch = None

    def overhead(self, now: float) -> float:
        """Takes the time that nothing has been charged for yet."""
        elapsed, self._charged_until = now - self._charged_until, now
        return elapsed if elapsed > 0.0 else 0.0
