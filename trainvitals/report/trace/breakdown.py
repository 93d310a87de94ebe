"""Gives each moment of a trace in which no useful work ran to one cause."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from statistics import median

from trainvitals.report.results import Where
from trainvitals.report.trace.intervals import length, merged, running_total, split
from trainvitals.report.trace.timeline import GpuWork, HostCall, Interval, Timeline

_WAITS_FOR_GPU = re.compile(r"Synchronize|(cuda|hip)Free$")
_LONG_SILENCE_S = 0.002  # Python takes microseconds from one operator to the next
_LONG_GAP_S = 0.01  # no launch takes this long
_LONGEST_LATENCY_S = 1e-4  # from the end of a kernel to the start of one that was queued behind it
_SPARE_GPU_FRAC = 0.05  # of the busiest GPU's kernel time
_WHOLE_FRAC = 0.9
_LINE_FRAC = 0.3  # of a cause's time, for a line to be named


@dataclass
class Loss:
    """The time lost to one cause, and the times at which the host was at the line to blame."""

    seconds: float = 0.0
    blamed: list[tuple[float, float]] = field(default_factory=list)  # a moment, and its seconds

    def add(self, moment: float, seconds: float) -> None:
        self.seconds += seconds
        self.blamed.append((moment, seconds))


class Breakdown:
    """A trace's steps, split into work and losses. Several GPUs are averaged."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.window = _recorded(timeline)
        self.total_s = length(self.window)
        self.fetching_s = length(split(self.window, timeline.fetches)[0])
        self.losses: defaultdict[tuple[str, str | None], Loss] = defaultdict(Loss)  # cause, detail
        self.pageable_copy_s = 0.0
        by_device = defaultdict(list)
        for work in timeline.work:
            by_device[work.device].append(work)
        running = {device: self._running(work) for device, work in by_device.items()}
        least_s = max(map(length, running.values()), default=0.0) * _SPARE_GPU_FRAC
        self.busy_s = {
            device: length(kernels)
            for device, kernels in sorted(running.items())
            if length(kernels) > least_s
        }
        self._weight = 1 / max(len(self.busy_s), 1)
        for device in self.busy_s:
            self._split_gpu(by_device[device], running[device])
        if not self.busy_s:
            self._split_silences(self._split_by_host_activity(self.window))

    @property
    def busy_frac(self) -> float | None:
        """The share in which kernels ran, collectives among them."""
        return sum(self.busy_s.values()) * self._weight / self.total_s if self.busy_s else None

    def lost_s(self, *causes: str) -> float:
        return sum(loss.seconds for (cause, _), loss in self.losses.items() if cause in causes)

    def lost_frac(self, *causes: str) -> float:
        return self.lost_s(*causes) / self.total_s

    def where(self, loss: Loss) -> Where | None:
        """The user's innermost line during a loss, if one holds a good part of it."""
        places: Counter[Where] = Counter()
        frames, entered, stack = self._timeline.frames, 0, []
        for moment, seconds in sorted(loss.blamed):
            while entered < len(frames) and frames[entered].start <= moment:
                stack.append(frames[entered])
                entered += 1
            while stack and stack[-1].end < moment:
                stack.pop()
            # A frame that lasts throughout, such as the one that calls `fit`, says nothing.
            if stack and stack[-1].end - stack[-1].start < self.total_s * _WHOLE_FRAC:
                places[stack[-1].where] += seconds  # type: ignore[assignment]
        first = (place for place, s in places.most_common(1) if s >= loss.seconds * _LINE_FRAC)
        return next(first, None)

    def _running(self, work: Sequence[GpuWork]) -> list[Interval]:
        return split(merged(each[:2] for each in work if each.is_kernel), self.window)[0]

    def _split_gpu(self, work: Sequence[GpuWork], kernels: list[Interval]) -> None:
        """The order settles a moment that two causes could claim."""

        def times(*kinds: str) -> list[Interval]:
            return merged(each[:2] for each in work if each.kind in kinds)

        if collectives := split(times("collective"), self.window)[0]:
            self._charge("communication", split(collectives, times("kernel"))[1])
        idle = split(split(self.window, kernels)[1], times("on_device"))[1]
        idle = self._split_by_host_activity(idle)
        # A pageable copy also holds the host up while the driver stages it.
        pageable = [each for each in work if each.pageable]
        staging = filter(None, map(self._timeline.launch_of, pageable))
        unpinned = merged([*(each[:2] for each in pageable), *(call[:2] for call in staging)])
        self.pageable_copy_s += length(split(idle, unpinned)[0]) * self._weight
        idle = self._claim("copy", idle, merged([*unpinned, *times("to_device", "to_host")]))
        idle = split(idle, self._held_back(work))[1]
        self._split_dry_spells(self._split_silences(idle), kernels)

    def _split_by_host_activity(self, idle: list[Interval]) -> list[Interval]:
        timeline = self._timeline
        idle = self._claim("recompile", idle, timeline.compilations)
        idle = self._claim("loader", idle, timeline.fetches)
        for name, spans in timeline.hooks.items():
            idle = self._claim("callback", idle, spans, name)
        if timeline.host_collectives:  # on a CPU, operators that run meanwhile are work
            exposed = timeline.host_collectives
            exposed = exposed if self.busy_s else split(exposed, timeline.operators)[1]
            idle = self._claim("communication", idle, exposed)
        return idle

    def _held_back(self, work: Sequence[GpuWork]) -> list[Interval]:
        """Long gaps before kernels that had been launched in time. The host is not to blame."""
        gaps, reached = [], None
        for each in work:
            if reached is not None and (call := self._timeline.launch_of(each)):
                since = max(reached, call.end)
                if each.start - since > _LONGEST_LATENCY_S:
                    gaps.append((since, each.start))
            reached = each.end if reached is None else max(reached, each.end)
        return gaps

    def _split_silences(self, idle: list[Interval]) -> list[Interval]:
        """Without operators in the trace, nothing says whose code ran in a silence."""
        return self._claim(
            "user_code" if self._timeline.operators else "pause", idle, self._silences
        )

    @cached_property
    def _silences(self) -> list[Interval]:
        """The long stretches in which the host ran no operator and made no call to the GPU."""
        quiet = split(self.window, self._timeline.operators)[1]
        quiet = split(quiet, merged(call[:2] for call in self._launching_calls))[1]
        return [span for span in quiet if span[1] - span[0] >= _LONG_SILENCE_S]

    @cached_property
    def _launching_calls(self) -> list[HostCall]:
        """Those of the threads that launch kernels. What other threads wait for costs nothing."""
        timeline = self._timeline
        launches = (timeline.launch_of(work) for work in timeline.work if work.is_kernel)
        threads = {call.thread for call in launches if call}
        return [call for call in timeline.calls if call.thread in threads]

    def _waits(self) -> Iterator[tuple[HostCall, str]]:
        """The calls in which the host may have waited for the GPU, each with its cause."""
        kinds = {w.correlation: w.kind for w in self._timeline.work if not w.is_kernel}
        kinds.pop(None, None)
        last_copy = None
        for call in self._launching_calls:
            kind = kinds.get(call.correlation)
            if kind in ("to_device", "to_host") or _WAITS_FOR_GPU.search(call.name):
                # torch makes a copy blocking by following it with a sync.
                yield call, "copy" if (kind or last_copy) == "to_device" else "sync"
            last_copy = kind

    def _split_dry_spells(self, idle: Sequence[Interval], kernels: Sequence[Interval]) -> None:
        """The host could have queued work for as long as it waited, so a wait explains that much
        of the idle time in the step's length after it. The rest is pauses, or launching."""
        steps = self._timeline.steps or self.window
        horizon_s = median(end - start for start, end in steps)
        waits, coming = list(self._waits()), 0
        ran_by = running_total(kernels)
        credits: list[tuple[HostCall, str, float]] = []
        for start, end in idle:
            while coming < len(waits) and waits[coming][0].start < end:
                call, cause = waits[coming]
                credits.append((call, cause, ran_by(call.end) - ran_by(call.start)))
                coming += 1
            left_s = end - start
            while credits and left_s > 0:
                call, cause, credit_s = credits.pop()
                if call.end >= start - horizon_s and credit_s > 0:
                    used_s = min(credit_s, left_s)
                    self.losses[cause, None].add(call.start, used_s * self._weight)
                    left_s -= used_s
                    credits += [(call, cause, credit_s - used_s)] * (credit_s > used_s)
            if end - start >= _LONG_GAP_S:
                self.losses["pause", None].add((start + end) / 2, left_s * self._weight)
            else:
                self.losses["launch", None].seconds += left_s * self._weight

    def _claim(
        self,
        cause: str,
        idle: list[Interval],
        during: Sequence[Interval],
        detail: str | None = None,
    ) -> list[Interval]:
        """Returns the idle time that is left."""
        claimed, left = split(idle, during)
        self._charge(cause, claimed, detail)
        return left

    def _charge(self, cause: str, spans: Sequence[Interval], detail: str | None = None) -> None:
        for start, end in spans:
            self.losses[cause, detail].add((start + end) / 2, (end - start) * self._weight)


def _recorded(timeline: Timeline) -> list[Interval]:
    """The trace's window, less what a repeating `schedule` skipped between its cycles."""
    start, end = timeline.window
    # A host that never waits can be whole steps ahead. The GPU then spends the host's steps on work
    # from before the recording, so its own stretch of time is the one to judge.
    if timeline.work and (first := timeline.launch_of(timeline.work[0])):
        began = timeline.work[0].start
        if began - first.end > (end - start) / 2:
            return [(began, max(work.end for work in timeline.work))]
    steps = timeline.steps
    usual_s = median(end - start for start, end in steps) if steps else 0.0
    skipped = [(a[1], b[0]) for a, b in pairwise(merged(steps)) if b[0] - a[1] > usual_s / 2]
    return split([timeline.window], skipped)[1]
