"""TensorBoard event files, on the step axis of Lightning's loggers."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainvitals.pipeline.events import Event, MetricsEvent, StepEvent
from trainvitals.pipeline.file_sink import FileSink
from trainvitals.pipeline.plugins import Run
from trainvitals.sinks.append_file import AppendFile
from trainvitals.sinks.tensorboard.tags import Summaries
from trainvitals.sinks.tensorboard.tfevents import FILE_VERSION, SESSION_START, record

_FILE_NAME = re.compile(r"events\.out\.tfevents\.(\d+)")
_MOST_HELD = 1000


@dataclass(frozen=True)
class _Resumption:
    """An attempt in a used folder, until it is clear whether it repeats earlier steps.

    Training that goes back must make readers forget the points that it replaces. A test run at
    step 0 must not, so nothing is forgotten until steps are seen to advance.
    """

    first_step: int | None = None
    evaluates: bool = False
    stepless: tuple[Event, ...] = ()  # held until there is a step to show them at
    written: tuple[bytes, ...] = ()  # to write again, since forgetting takes these too


class TensorBoardSink(FileSink):
    """A sink that writes one TensorBoard event file for each attempt."""

    async def open(self, run: Run) -> None:
        folder = self.open_folder(run)
        stamps = [int(m.group(1)) for name in folder.names() if (m := _FILE_NAME.match(name))]
        self._opened = time.time()
        # Readers take files in the order of their names.
        stamp = max([int(self._opened), *(earlier + 1 for earlier in stamps)])
        self._file = AppendFile(folder, f"events.out.tfevents.{stamp}.trainvitals")
        self._summaries = Summaries()
        self._by_seconds = run.is_launcher  # a command that is only watched has no steps
        self._resumption = _Resumption() if stamps else None
        self._step: int | None = None
        self._unnumbered_rows = 0
        self._unheaded = False
        start = b"" if stamps else record(self._opened, 0, SESSION_START)
        try:
            await self._file.append(record(self._opened, 0, FILE_VERSION) + start)
        except OSError:  # or every further try would leave one more empty file
            self._file.close()
            folder.remove(self._file.name)
            raise

    async def write(self, events: Sequence[Event]) -> None:
        if self._file.renew_if_deleted() or self._unheaded:
            self._unheaded = True
            await self._file.append(record(time.time(), 0, FILE_VERSION))
            self._unheaded = False
        before = self._resumption, self._step, self._unnumbered_rows
        try:
            await self._file.append(b"".join(self._records(events)))
        except BaseException:
            self._resumption, self._step, self._unnumbered_rows = before
            raise

    async def close(self) -> None:
        if self._resumption is not None:
            stepless, self._resumption = self._resumption.stepless, None
            await self.write(stepless)
        self._file.close()

    def _records(self, events: Sequence[Event]) -> list[bytes]:
        records: list[bytes] = []
        summaries_of = self._summaries.of
        for event in events:
            step = getattr(event, "step", None)
            step = self._step = step if type(step) is int else self._implied_step(event)
            if self._resumption is not None:
                records += self._while_resuming(self._resumption, event, step)
            else:
                for summary in summaries_of(event):
                    records.append(record(event.time, step or 0, summary))
        return records

    def _implied_step(self, event: Event) -> int | None:
        if self._by_seconds:
            return max(0, round(event.time - self._opened))
        if isinstance(event, MetricsEvent):
            self._unnumbered_rows += 1
            return self._unnumbered_rows - 1
        return self._step

    def _while_resuming(self, state: _Resumption, event: Event, step: int | None) -> list[bytes]:
        events = (*state.stepless, event)
        if step is None and len(events) < _MOST_HELD:
            self._resumption = replace(state, stepless=events)
            return []
        step = step or 0
        records = [
            record(e.time, step, summary) for e in events for summary in self._summaries.of(e)
        ]
        first_step = step if state.first_step is None else state.first_step
        stage = event.stage if isinstance(event, StepEvent) else None
        evaluates = state.evaluates or stage is not None
        if stage == "train" or (step > first_step and not evaluates):
            self._resumption = None
            # Twice, since one of TensorBoard's readers ignores the first that it meets.
            forget = record(event.time, step if stage else first_step, SESSION_START)
            return [forget, forget, *state.written, *records]
        written = (*state.written, *records)[:_MOST_HELD]
        self._resumption = _Resumption(first_step, evaluates, (), written)
        return records
