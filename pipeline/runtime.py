"""One attempt of one process: starts the sinks and sources, and stops them within bounds."""

import os
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import psutil
from msgspec.structs import replace

from trainvitals.pipeline.bus import PATIENCE_S, Bus, wait_for
from trainvitals.pipeline.config.loader import Config
from trainvitals.pipeline.events import Event, GpuEvent, HealthEvent, RunEvent
from trainvitals.pipeline.faults import say
from trainvitals.pipeline.file_sink import FileSink
from trainvitals.pipeline.plugins import HookSource, Plugin, Run, Shared
from trainvitals.pipeline.rundir.claim import ClaimedFolder
from trainvitals.pipeline.rundir.heartbeat import Heartbeat
from trainvitals.pipeline.rundir.launch import Launch
from trainvitals.pipeline.rundir.redaction import mask_command, mask_text
from trainvitals.pipeline.workers.sink_worker import SinkWorker
from trainvitals.pipeline.workers.source_worker import SourceWorker
from trainvitals.pipeline.workers.worker import Worker

P = TypeVar("P", bound=Plugin)

_OPEN_WAIT_S = 2.0
_LAST_POLL_WAIT_S = 1.5
_CLOSING_WORDS_SHARE = 0.1  # of the time-out, kept for the last events and the files' closing


def _wait_until(condition: Callable[[], bool], deadline: float) -> None:
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)


def _all_finished(workers: Iterable[Worker]) -> bool:
    return all(worker.finished for worker in workers)


class Runtime:
    """Builds every plugin first, so that a mistake stops it before `claim` writes anything."""

    def __init__(
        self, config: Config, launch: Launch, shared: Shared, claim: Callable[[], ClaimedFolder]
    ) -> None:
        sinks = [(entry, entry.build()) for entry in config.sinks]
        sources = [(entry, entry.build()) for entry in config.sources]
        self.place = claim()
        shared.recovered = self.place.ownership.recovered
        self.shared = shared
        self.run = Run(
            dir=self.place.dir,
            rank=launch.rank,
            local_rank=launch.local_rank,
            world_size=launch.world_size,
            local_world_size=launch.local_world_size,
            attempt=self.place.attempt,
            _shared=shared,
        )
        self.bus = Bus(
            [
                SinkWorker(entry, sink, self.run)
                for entry, sink in sinks
                if not (launch.rank and isinstance(sink, FileSink) and not sink.all_ranks)
            ]
        )
        self._config = config
        self._launch = launch
        self._plugins = [source for _, source in sources] + [o.sink for o in self.bus.sink_workers]
        self._pollers = [
            SourceWorker(entry, source, self.run, self.publish)
            for entry, source in sources
            if not isinstance(source, HookSource)
        ]
        self._heartbeat = Heartbeat(
            self.place, shared, self._publish_bad_health, self._leave_folder
        )
        self._reported: dict[str, tuple[int | None, int | None]] = {}

    def plugins(self, cls: type[P]) -> list[P]:
        return [plugin for plugin in self._plugins if isinstance(plugin, cls)]

    def start(self, command: Sequence[str] | None) -> None:
        """Without a `command` there is no `run.json`, as in a logger's folder."""
        sink_workers = self.bus.sink_workers
        self._heartbeat.start()
        try:
            if command is not None:
                masked = mask_command(command, self._config.substituted)
                self._heartbeat.record_start(self._launch, masked)
            for worker in sink_workers:
                worker.start()
            _wait_until(
                lambda: all(worker.opened or worker.failing for worker in sink_workers),
                time.monotonic() + _OPEN_WAIT_S,
            )
            for worker in sink_workers:
                if worker.mistake is not None:
                    raise worker.entry.node.error(worker.entry.key, str(worker.mistake))
        except BaseException:
            for worker in sink_workers:
                worker.abandon()
            self._heartbeat.record_end("failed")
            self._heartbeat.stop()
            stopping = [self._heartbeat, *(worker for worker in sink_workers if worker.opened)]
            _wait_until(lambda: _all_finished(stopping), time.monotonic() + _OPEN_WAIT_S)
            raise
        self.publish(self._start_event())
        for poller in self._pollers:
            poller.start()

    def publish(self, event: Event, block: bool = False) -> None:
        """Fills in this process's rank and attempt, and the current step, where they are empty."""
        if isinstance(event, Event):
            run, missing = self.run, {}
            if (run.rank or run.attempt) and not (event.rank or event.attempt):
                missing = {"rank": run.rank, "attempt": run.attempt}
            if self.shared.step is not None and getattr(event, "step", 0) is None:
                missing["step"] = self.shared.step
            if missing:
                event = replace(event, **missing)
            if isinstance(event, GpuEvent):
                self.shared.gpus[event.index] = event
        self.bus.publish(event, block)

    def close(self, ending: RunEvent, conclude: Callable[[], None] | None = None) -> None:
        """`conclude` runs once the sinks have everything, and may still publish."""
        began = time.monotonic()
        deadline = began + self._config.close_timeout
        drained_by = deadline - _CLOSING_WORDS_SHARE * self._config.close_timeout
        self._stop_sources(min(began + _LAST_POLL_WAIT_S, (began + deadline) / 2))
        stuck = self.bus.flush(began + PATIENCE_S - time.monotonic(), drained_by)
        for worker in stuck:
            worker.abandon()
        if conclude is not None:
            try:
                conclude()
            except Exception as error:
                self.shared.faults.survived("summary", error)
        if ending.error is not None:
            ending = replace(ending, error=mask_text(ending.error, self._config.substituted))
        for event in [*self._health(), replace(ending, time=time.time())]:
            self.publish(event, block=True)
        self.bus.shut()
        working = [worker for worker in self.bus.sink_workers if worker not in stuck]
        for worker in working:
            worker.stop()
        for worker in wait_for(working, lambda _: False, PATIENCE_S, deadline):
            worker.abandon()
            say(f"{worker.name}: gave up waiting for it to close")
        # One that only raises, and does not hang, can still close its files in time.
        raising = [worker for worker in stuck if worker.failing]
        _wait_until(lambda: _all_finished(raising), min(deadline, time.monotonic() + 0.5))
        self._say_losses()
        self._heartbeat.record_end(ending.status)
        self._heartbeat.stop()
        last_call = min(time.monotonic() + PATIENCE_S, max(deadline, time.monotonic() + 0.2))
        _wait_until(lambda: self._heartbeat.finished, last_call)

    def _start_event(self) -> RunEvent:
        return RunEvent(
            phase="start",
            launcher=self.shared.launcher or None,
            host=socket.gethostname(),
            pid=os.getpid(),
            local_rank=self.run.local_rank,
            world_size=self.run.world_size,
            local_world_size=self.run.local_world_size,
            process_start=psutil.Process().create_time(),
            deadline=self._launch.deadline,
        )

    def _leave_folder(self) -> None:
        """The files are now another process's, which even tidying them would harm."""
        self.bus.shut()
        for worker in self.bus.sink_workers:
            worker.may_close = not isinstance(worker.sink, FileSink)
            worker.abandon()

    def _stop_sources(self, deadline: float) -> None:
        for poller in self._pollers:
            poller.stop()
        _wait_until(lambda: _all_finished(self._pollers), deadline)
        for poller in self._pollers:
            if not poller.finished:
                self.shared.faults.record(poller.name, "did not answer; closing without it")

    def _health(self) -> list[HealthEvent]:
        counts = self.shared.faults.counts.copy()
        sinks = [worker.health(counts.pop(worker.name, 0)) for worker in self.bus.sink_workers]
        return [
            *(health for health in sinks if not _is_quiet_internal(health)),
            *(
                HealthEvent(source=origin.removeprefix("source "), errors=count)
                for origin, count in counts.items()
            ),
        ]

    def _publish_bad_health(self) -> None:
        for health in self._health():
            name, losses = f"{health.sink}/{health.source}", (health.dropped, health.errors)
            if any(losses) and self._reported.get(name) != losses:
                self._reported[name] = losses
                self.publish(health)

    def _say_losses(self) -> None:
        for worker in self.bus.sink_workers:
            health = worker.health()
            if health.dropped:
                say(f"{worker.name}: wrote {health.written:,} events and lost {health.dropped:,}")


def _is_quiet_internal(health: HealthEvent) -> bool:
    """Sinks that the user did not configure are named with a `_`, and shown only in trouble."""
    return str(health.sink).startswith("_") and not (health.dropped or health.errors)
