"""Hands each event to the queues of the sinks that take its kind."""

import math
import time
from collections.abc import Callable, Iterable, Sequence

from trainvitals.pipeline.events import BUILT_IN_EVENTS, Event, is_plugin_kind, kind_of
from trainvitals.pipeline.outlet import Outlet

PATIENCE_S = 5.0
_LAST_TRY_S = 1.0


class Bus:
    def __init__(self, outlets: Sequence[Outlet]) -> None:
        self.outlets = outlets
        self._routes: dict[type, tuple[Outlet, ...]] = {}
        self._open = True

    def publish(self, event: Event, patient: bool = False) -> None:
        """Safe from any thread. Only a `patient` caller is ever slowed by a full queue."""
        try:
            outlets = self._routes[type(event)]
        except KeyError:
            outlets = self._route(type(event))
        for outlet in outlets:
            queue = outlet.queue
            if len(queue) < outlet.calm_below:
                queue.append(event)
            else:
                outlet.offer(event, patient)

    def shut(self) -> None:
        """From now on, events go nowhere."""
        self._open = False
        self._routes = {}

    def flush(self, grace_s: float = 0.0, deadline: float = math.inf) -> list[Outlet]:
        """Waits for what is queued now to be written. Returns the sinks that it gave up on."""
        receipts = {outlet: outlet.request_flush() for outlet in self.outlets}
        return wait_for(receipts, lambda outlet: bool(receipts[outlet]), grace_s, deadline)

    def _route(self, event_type: type) -> tuple[Outlet, ...]:
        if not issubclass(event_type, Event):
            raise TypeError(f"only a trainvitals.Event can be published, not {event_type.__name__}")
        kind = kind_of(event_type)
        if event_type not in BUILT_IN_EVENTS and not is_plugin_kind(kind):
            raise TypeError(
                f"{event_type.__name__} needs a kind made of letters, digits and a dot: "
                f'class {event_type.__name__}(Event, tag="my_plugin.reading")'
            )
        outlets = tuple(o for o in self.outlets if self._open and o.entry.takes(kind))
        self._routes[event_type] = outlets
        return outlets


def wait_for(
    outlets: Iterable[Outlet], done: Callable[[Outlet], bool], grace_s: float, deadline: float
) -> list[Outlet]:
    """Waits while sinks make progress, and returns those that stopped short of `done`.

    A sink that was hanging already gets `grace_s` more; one that was failing, one more try.
    """
    began = time.monotonic()
    errors = {outlet: outlet.errors for outlet in outlets}
    stuck: list[Outlet] = []
    while waiting := [o for o in errors if not (o.finished or done(o) or o in stuck)]:
        now = time.monotonic()
        for outlet in waiting:
            if outlet.failing:
                out_of_chances = outlet.errors > errors[outlet] or now - began > _LAST_TRY_S
            else:
                out_of_chances = now - began >= grace_s
            if now > deadline or (out_of_chances and outlet.stalled_s() > PATIENCE_S):
                stuck.append(outlet)
        time.sleep(0.0005 if now - began < 0.1 else 0.01)
    return stuck
