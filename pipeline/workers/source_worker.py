"""Everything around a polled source: its schedule, and surviving its faults."""

import time
from collections.abc import Callable
from dataclasses import replace

from trainvitals.pipeline.config.loader import SourceEntry
from trainvitals.pipeline.events import Event
from trainvitals.pipeline.faults import Faults
from trainvitals.pipeline.plugins import Run, Source
from trainvitals.pipeline.workers.worker import Worker, outcome

_LONGEST_NAP_S = 1e9


class SourceWorker(Worker):
    """The thread that opens, polls and closes one source."""

    def __init__(
        self,
        entry: SourceEntry,
        source: Source,
        run: Run,
        faults: Faults,
        publish: Callable[[Event, "SourceWorker"], None],
    ) -> None:
        super().__init__(f"source {entry.name}", faults, uses_event_loop=source.uses_event_loop)
        if entry.interval is not None:
            source.interval = entry.interval
        self.source = source
        self.tried = False  # to open it
        self.opened = False
        self._run = replace(run, _plugin=self.name)
        self._publish = publish

    async def _work(self) -> None:
        while True:
            last_round = self._stopping
            began = time.monotonic()
            await self._poll()
            if last_round:
                break
            # A slow source still rests, since its CPU time is training's.
            interval = min(self.source.interval, _LONGEST_NAP_S)
            await self._nap(max(began + interval - time.monotonic(), interval / 10))
        if self.opened:
            await outcome(self.source.close())

    async def _poll(self) -> None:
        try:
            if not self.opened:
                await outcome(self.source.open(self._run))
                self.opened = self.tried = True
            for event in await outcome(self.source.poll(), self._uses_event_loop) or ():
                self._publish(event, self)
        except BaseException as error:
            self.tried = True
            self._faults.survived(self.name, error)
