"""Everything around a polled source: its schedule, and surviving its faults."""

import time
from collections.abc import Callable

from trainvitals.pipeline.config.loader import SourceEntry
from trainvitals.pipeline.events import Event
from trainvitals.pipeline.plugins import Run, Source
from trainvitals.pipeline.workers.worker import Worker, outcome


class SourceWorker(Worker):
    def __init__(
        self, entry: SourceEntry, source: Source, run: Run, publish: Callable[[Event], None]
    ) -> None:
        super().__init__(f"source {entry.name}", run._shared.faults, source)
        if entry.interval is not None:
            source.interval = entry.interval
        self._source = source
        self._run = run
        self._publish = publish
        self._opened = False

    async def _work(self) -> None:
        while True:
            last_round = self._stopping
            began = time.monotonic()
            await self._poll()
            if last_round:
                break
            # A slow source still rests, since its CPU time is training's.
            interval = self._source.interval
            await self._nap(max(began + interval - time.monotonic(), interval / 10))
        if self._opened:
            await outcome(self._source.close(), self._timeout_s)

    async def _poll(self) -> None:
        try:
            if not self._opened:
                await outcome(self._source.open(self._run), self._timeout_s)
                self._opened = True
            for event in await outcome(self._source.poll(), self._timeout_s) or ():
                self._publish(event)
        except BaseException as error:
            self._faults.survived(self.name, error)
