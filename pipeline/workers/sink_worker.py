"""Everything around a sink: its queue, batching, retry, time-outs and counts."""

import math
import threading
import time
from collections import deque
from dataclasses import replace
from typing import NamedTuple

from trainvitals.pipeline.config.loader import SinkEntry
from trainvitals.pipeline.events import Event, HealthEvent
from trainvitals.pipeline.faults import ConfigError, Faults
from trainvitals.pipeline.plugins import Run, Sink
from trainvitals.pipeline.rundir.open_folder import FolderGone
from trainvitals.pipeline.workers.worker import Worker, outcome

_WAKE_AT_EVENTS = 2048
_LARGEST_BATCH = 4096
_LARGEST_BATCH_BYTES = 2_000_000
LARGEST_QUEUE_BYTES = 48_000_000
_CALLERS_WAIT_S = 1.0
_LONGEST_OUTAGE_S = 60.0
_TRIES = 5
_FIRST_PAUSE_S = 0.05
_LONGEST_PAUSE_S = 2.0

_this_thread = threading.local()


def note_progress() -> None:
    """Lets a sink show, during one long call, that it is not stuck."""
    if (worker := getattr(_this_thread, "worker", None)) is not None:
        worker.busy_since = time.monotonic()


def note_lost(count: int, reason: str) -> None:
    """Lets a sink count events of the batch that it has just written as left out."""
    if (worker := getattr(_this_thread, "worker", None)) is not None:
        worker.refuse(count, reason)


class _Heavy(NamedTuple):
    """A queued event that is large enough to count against the queue's bytes."""

    event: Event
    size: int


class SinkWorker(Worker):
    """The thread that feeds one sink from its queue, with batching, retries and counts."""

    def __init__(self, entry: SinkEntry, sink: Sink, run: Run, faults: Faults) -> None:
        super().__init__(f"sink {entry.name}", faults, uses_event_loop=sink.uses_event_loop)
        self.entry = entry
        self.sink = sink
        self.queue: deque[Event | _Heavy] = deque()
        self.max_bytes = LARGEST_QUEUE_BYTES
        self.wake_at = min(_WAKE_AT_EVENTS, entry.max_events // 2)
        self.opened = False
        self.may_close = True
        self.mistake: ConfigError | None = None
        self.failing = False
        self.busy_since: float | None = None  # when the work that has not yet succeeded began
        self._run = replace(run, _plugin=self.name)
        # Callers that can wait stop short of the limit, which leaves room for those that cannot.
        self._wait_at = entry.max_events - entry.max_events // 8
        self._idle = False
        self.abandoned = False
        self._flushes: deque[list[bool]] = deque()
        self._bytes = 0
        self._given_up_as = ""
        self._in_flight = 0
        self._batch_size = 1
        self._quickest_s = math.inf
        self._written = self._dropped = self.errors = 0
        self._counting = threading.RLock()  # re-entrant, since a signal handler may log

    def offer(self, event: Event, block: bool, size: int = 0) -> None:
        """Handles a large event, or any when the queue is filling up: wakes, blocks or drops."""
        if self.abandoned:
            self._drop(1, self._given_up_as)
            return
        if size > self.max_bytes:
            self._drop(1, f"one takes more than the queue's {self.max_bytes / 1e6:.0f} MB")
            return
        if len(self.queue) >= self.wake_at or self._bytes + size > self.max_bytes // 8:
            self._wake_if_idle()
        if self.entry.when_full == "wait":
            if block:
                self._wait_for_room(size)
            if self._is_full(self.entry.max_events, size):
                self._drop(1, "its queue is full")
                return
        while self._is_full(self.entry.max_events, size) and self._take(1):
            self._drop(1, "its queue is full")
        if size:
            with self._counting:
                self._bytes += size
        self.queue.append(_Heavy(event, size) if size else event)

    def refuse(self, count: int, reason: str) -> None:
        self._in_flight = max(0, self._in_flight - count)
        self._drop(count, reason)

    def stalled_s(self) -> float:
        since = self.busy_since
        return 0.0 if since is None else time.monotonic() - since

    def request_flush(self) -> list[bool]:
        """Returns a receipt, which stays empty until all that is queued now has been handled."""
        receipt: list[bool] = []
        self._flushes.append(receipt)
        self.wake()
        return receipt

    def abandon(self, reason: str = "it had not finished when the run closed") -> None:
        """Gives up on a sink, and counts what it still held and whatever comes later."""
        self._given_up_as = reason
        self.abandoned = True
        self.wake_at = 0
        lost, self._in_flight = self._in_flight, 0
        while events := self._take(len(self.queue)):
            lost += len(events)
        if lost:
            self._drop(lost, reason)
        self.stop()

    def health(self, further_errors: int = 0) -> HealthEvent:
        errors = self.errors + further_errors
        return HealthEvent(
            sink=self.entry.name, written=self._written, dropped=self._dropped, errors=errors
        )

    def _wake_if_idle(self) -> None:
        if self._idle:
            self._idle = False
            self.wake()

    def _is_full(self, most_events: int, size: int) -> bool:
        """Whether there is no room for one more event of `size` bytes."""
        return len(self.queue) >= most_events or self._bytes + size > self.max_bytes

    def _wait_for_room(self, size: int) -> None:
        # Polling needs no lock, so a signal handler that logs cannot deadlock with its caller.
        while self._is_full(self._wait_at, size) and self.queue and not self.finished:
            if self.stalled_s() > _CALLERS_WAIT_S:
                return
            self._wake_if_idle()
            time.sleep(0.002)

    def _take(self, count: int) -> list[Event]:
        """The oldest events: `count` of them, or fewer if they are large."""
        events: list[Event] = []
        pop, size = self.queue.popleft, 0
        try:
            for _ in range(count):
                item = pop()
                if isinstance(item, _Heavy):
                    events.append(item.event)
                    size += item.size
                    if size > _LARGEST_BATCH_BYTES:
                        break
                else:
                    events.append(item)
        except IndexError:  # another thread dropped some meanwhile
            pass
        if size:
            with self._counting:
                self._bytes -= size
        return events

    def _drop(self, count: int, reason: str) -> None:
        with self._counting:
            self._dropped += count
        self._faults.alert(self.name, f"dropping events, as {reason}", key=reason)

    def _failed(self, error: BaseException) -> None:
        self.errors += 1
        self.failing = True
        self._faults.mention(self.name, error)

    async def _work(self) -> None:
        _this_thread.worker = self
        if not await self._open():
            return
        while not self.abandoned:
            last_round = self._stopping
            receipts = [self._flushes.popleft() for _ in range(len(self._flushes))]
            began = time.monotonic()
            waiting = len(self.queue)
            while waiting > 0 and (batch := self._take(min(waiting, self._batch_size))):
                waiting -= len(batch)
                await self._deliver(batch)
            if not self.queue:
                self.busy_since = None
            for receipt in receipts:
                receipt.append(True)
            if last_round:
                break
            self._idle = True
            if len(self.queue) <= self.wake_at and not (self._flushes or self._stopping):
                # All sinks wake on the same beat, so each finds the caches warm from the last.
                tick_s = self.entry.tick_s
                await self._nap(began - began % tick_s + tick_s - time.monotonic())
            self._idle = False
        self.busy_since = time.monotonic()
        try:
            if self.may_close:
                await outcome(self.sink.close())
        except BaseException as error:
            self._failed(error)

    async def _open(self) -> bool:
        self.busy_since = time.monotonic()
        pause_s = _FIRST_PAUSE_S
        while not self.abandoned:
            try:
                await outcome(self.sink.open(self._run))
            except BaseException as error:
                if isinstance(error, ConfigError) and not self.failing:
                    self.mistake = error
                    self.failing = True
                else:
                    self._failed(error)
                await self._nap(pause_s)
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            else:
                self.opened, self.failing, self.busy_since = True, False, None
                return True
        return False

    async def _deliver(self, batch: list[Event]) -> None:
        self._in_flight = len(batch)
        # After one lost batch, the next gets a single try: the sink is probably broken.
        tries_left = 1 if self.failing else _TRIES
        pause_s = _FIRST_PAUSE_S
        while not self.abandoned:
            began = time.monotonic()
            self.busy_since = self.busy_since or began
            try:
                await outcome(self.sink.write(batch), self._uses_event_loop)
            except FolderGone as error:
                self.refuse(self._in_flight, str(error))
                self._batch_size = _LARGEST_BATCH
                return
            except BaseException as error:
                self._failed(error)
                tries_left -= 1
                if tries_left <= 0 and not self._may_pass(error):
                    lost, self._in_flight = self._in_flight, 0
                    self._drop(lost, "it keeps failing")
                    self._batch_size = min(4 * self._batch_size, _LARGEST_BATCH)
                    return
                await self._nap(pause_s)
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            else:
                self._written += self._in_flight
                self._in_flight, self.failing, self.busy_since = 0, False, None
                self._fit_batch_size(len(batch), time.monotonic() - began)
                return

    def _may_pass(self, error: BaseException) -> bool:
        """A full disk or a lost network is waited out, until that starts to cost newer events."""
        full = self._is_full(self._wait_at, self.max_bytes // 8)
        crowded = full and self.stalled_s() > _LONGEST_OUTAGE_S
        return isinstance(error, OSError) and not crowded

    def _fit_batch_size(self, count: int, took_s: float) -> None:
        """Keeps each write short, so that a slow sink is still seen to make progress."""
        self._quickest_s = min(self._quickest_s, took_s)
        beyond_latency_s = took_s - self._quickest_s
        if beyond_latency_s > _CALLERS_WAIT_S / 2:
            self._batch_size = max(1, count // 2)
        elif count == self._batch_size and beyond_latency_s < _CALLERS_WAIT_S / 5:
            growth = 8 if took_s < 0.02 else 2
            self._batch_size = min(growth * count, _LARGEST_BATCH)
