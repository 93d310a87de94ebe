"""Hands each event to the queues of the sinks that take its kind."""

import math
import time
from collections.abc import Callable, Iterable, Sequence

from trainvitals.pipeline.events import BUILT_IN_EVENTS, Event, StepEvent, is_plugin_kind, kind_of
from trainvitals.pipeline.workers.event_size import SMALL_EVENT_BYTES, size_of
from trainvitals.pipeline.workers.sink_worker import SinkWorker

PATIENCE_S = 5.0
_LAST_TRY_S = 1.0
_ALL_QUEUES_BYTES = 144_000_000


class Bus:
    """The router between whoever publishes events and the sinks' queues."""

    def __init__(self, sink_workers: Sequence[SinkWorker]) -> None:
        self.sink_workers = sink_workers
        self._routes: dict[type, tuple[SinkWorker, ...]] = {}
        self._open = True
        for worker in sink_workers:
            worker.max_bytes = min(worker.max_bytes, _ALL_QUEUES_BYTES // len(sink_workers))

    def publish(self, event: Event, block: bool = False) -> None:
        """Safe from any thread. Only a `block` caller is ever slowed by a full queue."""
        try:
            sink_workers = self._routes[type(event)]
        except KeyError:
            sink_workers = self._route(type(event))
        if type(event) is not StepEvent and (size := size_of(event)) > SMALL_EVENT_BYTES:
            for worker in sink_workers:
                worker.offer(event, block, size)
            return
        for worker in sink_workers:
            queue = worker.queue
            if len(queue) < worker.wake_at:
                queue.append(event)
            else:
                worker.offer(event, block)

    def shut(self) -> None:
        """From now on, events go nowhere."""
        self._open = False
        self._routes = {}

    def flush(self, grace_s: float = 0.0, deadline: float = math.inf) -> list[SinkWorker]:
        """Waits for what is queued now to be written. Returns the sinks that it gave up on."""
        receipts = {worker: worker.request_flush() for worker in self.sink_workers}
        return wait_for(receipts, lambda worker: bool(receipts[worker]), grace_s, deadline)

    def _route(self, event_type: type) -> tuple[SinkWorker, ...]:
        if not issubclass(event_type, Event):
            raise TypeError(f"only a trainvitals.Event can be published, not {event_type.__name__}")
        kind = kind_of(event_type)
        if event_type not in BUILT_IN_EVENTS and not is_plugin_kind(kind):
            raise TypeError(
                f"{event_type.__name__} needs a kind made of letters, digits and a dot: "
                f'class {event_type.__name__}(Event, tag="my_plugin.reading")'
            )
        sink_workers = tuple(o for o in self.sink_workers if self._open and o.entry.takes(kind))
        self._routes[event_type] = sink_workers
        return sink_workers


def wait_for(
    sink_workers: Iterable[SinkWorker],
    done: Callable[[SinkWorker], bool],
    grace_s: float,
    deadline: float,
) -> list[SinkWorker]:
    """Waits while sinks make progress, and returns those that stopped short of `done`.

    A sink that was hanging already gets `grace_s` more; one that was failing, one more try.
    """
    began = time.monotonic()
    errors = {worker: worker.errors for worker in sink_workers}
    stuck: list[SinkWorker] = []
    while waiting := [o for o in errors if not (o.finished or done(o) or o in stuck)]:
        now = time.monotonic()
        for worker in waiting:
            if worker.failing:
                out_of_chances = worker.errors > errors[worker] or now - began > _LAST_TRY_S
            else:
                out_of_chances = now - began >= grace_s
            if now > deadline or (out_of_chances and worker.stalled_s() > PATIENCE_S):
                stuck.append(worker)
        time.sleep(0.0005 if now - began < 0.1 else 0.01)
    return stuck
