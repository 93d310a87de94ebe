"""Charges every moment of a run to one activity of one batch. It is fed clock readings."""

from collections import defaultdict

Times = defaultdict[str, float]  # seconds, by activity


def no_times() -> Times:
    return defaultdict(float)


def move(source: Times, target: Times) -> None:
    for activity, seconds in source.items():
        target[activity] += seconds
    source.clear()


class HostClock:
    """A stack of activities. The innermost gets the time, so no moment is counted twice."""

    __slots__ = ("_outer", "_since", "activity", "between", "depth", "times")

    def __init__(self, now: float) -> None:
        self.between = no_times()  # since the last batch ended; the next batch takes it over
        self.times = self.between
        self.activity = "other"
        self.depth = 0
        self._since = now
        self._outer: list[tuple[Times, str]] = []

    def switch(self, activity: str, now: float) -> str:
        """Replaces the innermost activity, and returns it."""
        ended = self.activity
        self.times[ended] += now - self._since
        self.activity, self._since = activity, now
        return ended

    def enter(self, activity: str, times: Times, now: float) -> None:
        """Interrupts the innermost activity with one that is charged to `times`."""
        self.times[self.activity] += now - self._since
        self._outer.append((self.times, self.activity))
        self.depth += 1
        self.times, self.activity, self._since = times, activity, now

    def leave(self, depth: int, now: float) -> None:
        """Goes back to the activity that was innermost at `depth`."""
        outer = self._outer
        if depth < self.depth:
            self.times[self.activity] += now - self._since
            self.times, self.activity = outer[depth]
            self._since, self.depth = now, depth
            del outer[depth:]

    def depth_before(self, activity: str) -> int | None:
        """The depth from which the innermost `activity` was entered, if it is still open."""
        found = [depth for depth, (_, name) in enumerate(self._outer) if name == activity]
        return found[-1] - 1 if found else None
