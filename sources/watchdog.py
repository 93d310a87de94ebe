"""Notices that batches have stopped, and records where every thread stands. Kills nothing."""

import math
import sys
import threading
import time
import traceback
from types import FrameType

from trainvitals.pipeline.events import FindingEvent, StepEvent
from trainvitals.pipeline.plugins import Run, Source

_MOST_FRAMES = 80  # of each thread, innermost


class WatchdogSource(Source):
    """A source of `stalled` findings, for when no batch has ended for far longer than usual.

    min_stall_s: no shorter pause is a stall.
    factor: a pause is a stall only if it is also this many times the longest pause so far.
    """

    interval = 5.0

    def __init__(self, min_stall_s: float = 300.0, factor: float = 5.0) -> None:
        if not 0 < min_stall_s < math.inf:
            raise ValueError(f"min_stall_s must be above 0, not {min_stall_s}")
        if not 1 <= factor < math.inf:
            raise ValueError(f"factor must be at least 1, not {factor}")
        self._min_stall_s = min_stall_s
        self._factor = factor
        self._clock = time.monotonic

    def open(self, run: Run) -> None:
        self._run = run
        self._batch: StepEvent | None = None
        self._polled_at = self._clock()
        self._poll_gap_s = self.interval
        self._quiet_s = 0.0
        self._first_batch_s = 0.0
        self._longest_pause_s: float | None = None
        self._last_stall_s = 0.0
        self._stalls = 0
        self._reported = False

    def poll(self) -> list[FindingEvent]:
        gap_s = self._running_time()
        batch = self._run.last_batch
        if batch is None:
            return []
        if batch is self._batch:
            self._quiet_s += gap_s
        else:
            self._note_progress(batch, gap_s)
        if self._reported:
            return []
        # The first batch may include compilation, so it counts only while it is all that is known.
        usual_s = self._first_batch_s if self._longest_pause_s is None else self._longest_pause_s
        if self._quiet_s < max(self._min_stall_s, self._factor * usual_s):
            return []
        self._reported = True
        return [self._report(batch, usual_s)]

    def _running_time(self) -> float:
        """Since the last poll. One that is very late means that the process was suspended."""
        now = self._clock()
        gap_s, most_s = now - self._polled_at, 3 * max(self._poll_gap_s, self.interval)
        self._polled_at, self._poll_gap_s = now, gap_s
        return min(gap_s, most_s)

    def _note_progress(self, batch: StepEvent, gap_s: float) -> None:
        # Polls bound the pause; the batch's own timing says where between the bounds it lies.
        pause_s = min(max(self._quiet_s, batch.wall_s), self._quiet_s + 2 * gap_s)
        if self._batch is None:
            self._first_batch_s = (batch.data_wait_s or 0.0) + (batch.compute_s or 0.0)
        else:
            if self._reported:
                # One stall must not blunt the watchdog, but a pause that recurs is ordinary.
                pause_s, self._last_stall_s = min(pause_s, self._last_stall_s), pause_s
            self._longest_pause_s = max(self._longest_pause_s or 0.0, pause_s)
        self._batch, self._quiet_s, self._reported = batch, 0.0, False

    def _report(self, batch: StepEvent, usual_s: float) -> FindingEvent:
        self._stalls += 1
        message = f"No batch has ended for {self._quiet_s:.0f} s, since step {batch.step}"
        frames = sys._current_frames()
        main = frames.get(threading.main_thread().ident or 0)
        where = f"; the main thread is at {_place(main, main.f_lineno)}" if main else ""
        self._run.warn(
            f"{message}{where}. Every thread's stack is in the `stalled` finding",
            key=f"stall {self._stalls}",
        )
        return FindingEvent(
            step=batch.step,
            code="stalled",
            severity="warning",
            message=message,
            action="Read the stacks to see what training is waiting for; with several ranks, "
            "look for the one that is not in a collective.",
            evidence={
                "stalled_s": round(self._quiet_s, 1),
                "longest_pause_s": round(usual_s, 1),
                "stage": batch.stage,
                "stacks": _stacks(frames),
            },
        )


def _place(frame: FrameType, line: int) -> str:
    # Without the source text: reading it could block on the very file system that has stalled.
    return f'"{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'


def _stacks(frames: dict[int, FrameType]) -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    main = threading.main_thread().ident
    lines = []
    for ident in sorted(frames, key=lambda ident: ident != main):
        lines.append(f"Thread {names.get(ident, ident)} (most recent call last):")
        stack = list(traceback.walk_stack(frames[ident]))[:_MOST_FRAMES]
        lines += [f"  File {_place(frame, line)}" for frame, line in reversed(stack)]
    return "\n".join(lines)
