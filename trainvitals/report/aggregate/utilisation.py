"""A GPU's utilisation during training alone, without start-up and validation."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable

from trainvitals.pipeline.events import GpuEvent

_WINDOW_S = 1.0  # the longest time that one reading looks back over
_MOST_WAITING = 8192
_FEWEST_POLLS = 2
_LARGEST_STANDARD_ERROR = 0.05


class TrainingUtilisation:
    """Matches polls with the spans of training that they fall in. Either may arrive first."""

    def __init__(self) -> None:
        self._spans: deque[list[float]] = deque(maxlen=_MOST_WAITING)
        self._polls: deque[tuple[float, int, float]] = deque(maxlen=_MOST_WAITING)
        # By GPU: the number of readings, their sum, and the sum of their squares.
        self._sums: defaultdict[int, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])

    def begin_span(self, time: float) -> None:
        self._spans.append([time, time])

    def extend_span(self, time: float) -> None:
        if self._spans:
            self._spans[-1][1] = time
            self._match()

    def add(self, polls: Iterable[GpuEvent]) -> None:
        for poll in polls:
            # Another job's kernels count in the reading too.
            if poll.util_pct is not None and not (poll.other_processes or poll.other_memory_bytes):
                self._polls.append((poll.time, poll.index, min(max(poll.util_pct / 100, 0.0), 1.0)))
        self._match()

    def mean(self, index: int | None) -> float | None:
        """Of one GPU or, with None, of the busiest. Absent if the readings are too few to trust."""
        if index is None:
            sums = max(self._sums.values(), key=lambda each: each[1] / each[0], default=None)
        else:
            sums = self._sums.get(index)
        if sums is None or sums[0] < _FEWEST_POLLS:
            return None
        count, total, squares = sums
        variance = max(squares - total * total / count, 0.0) / (count - 1)
        return total / count if math.sqrt(variance / count) <= _LARGEST_STANDARD_ERROR else None

    def _match(self) -> None:
        spans, polls = self._spans, self._polls
        while spans and polls:
            (begin, end), (time, index, share) = spans[0], polls[0]
            if time <= end:
                polls.popleft()
                if time - _WINDOW_S >= begin:
                    sums = self._sums[index]
                    sums[:] = sums[0] + 1, sums[1] + share, sums[2] + share * share
            elif len(spans) > 1:
                spans.popleft()
            else:
                return
