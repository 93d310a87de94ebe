"""One process's step events, added up as they stream by."""

import math
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from trainvitals.pipeline.events import StepEvent

WARM_UP_BATCHES = 3
_RECENT_BATCHES = 32
_BINS_PER_E_FOLD = 100  # percentiles are good to half a percent
_SHORTEST_BATCH_S = 1e-9  # anything less was not timed


@dataclass(slots=True)
class Block:
    """Sums over some training batches."""

    batches: int = 0
    samples: int = 0
    total_s: float = 0.0
    timed_waits: int = 0
    wait_s: float = 0.0
    epoch_wait_s: float = 0.0  # the part of wait_s spent on each epoch's first batch
    compute_s: float = 0.0
    backward_s: float = 0.0
    forward_and_optimizer_s: float = 0.0
    checkpoint_s: float = 0.0
    gpu_timed_s: float = 0.0  # total_s of the batches that the GPU's clock timed too
    gpu_idle_s: float = 0.0
    gpu_starved_s: float = 0.0  # the part of gpu_idle_s that the loader accounts for
    longest_s: float = 0.0
    quickest_own_s: float = math.inf  # compute less backward, which waits for other ranks
    end: float = 0.0

    def absorb(self, other: "Block") -> None:
        self.batches += other.batches
        self.samples += other.samples
        self.total_s += other.total_s
        self.timed_waits += other.timed_waits
        self.wait_s += other.wait_s
        self.epoch_wait_s += other.epoch_wait_s
        self.compute_s += other.compute_s
        self.backward_s += other.backward_s
        self.forward_and_optimizer_s += other.forward_and_optimizer_s
        self.checkpoint_s += other.checkpoint_s
        self.gpu_timed_s += other.gpu_timed_s
        self.gpu_idle_s += other.gpu_idle_s
        self.gpu_starved_s += other.gpu_starved_s
        self.longest_s = max(self.longest_s, other.longest_s)
        self.quickest_own_s = min(self.quickest_own_s, other.quickest_own_s)
        self.end = max(self.end, other.end)

    def share(self, seconds: float) -> float:
        return seconds / self.total_s if self.total_s > 0 else 0.0

    @property
    def data_wait_frac(self) -> float | None:
        """Absent unless the wait was measured for most batches."""
        return self.share(self.wait_s) if 2 * self.timed_waits > self.batches else None

    @property
    def gpu_idle_frac(self) -> float | None:
        return min(self.gpu_idle_s / self.gpu_timed_s, 1.0) if self.gpu_timed_s > 0 else None

    @property
    def starved_frac(self) -> float:
        """The share of the time that a loader which kept up would save."""
        if self.gpu_timed_s > 0:
            return self.gpu_starved_s / self.gpu_timed_s
        return self.share(self.wait_s)

    @property
    def overhead_frac(self) -> float:
        """The share lost between batches to anything but the loader."""
        if (idle := self.gpu_idle_frac) is not None:
            return idle - self.starved_frac
        return self.share(self.total_s - self.wait_s - self.compute_s)

    @property
    def samples_per_s(self) -> float | None:
        return self.samples / self.total_s if self.samples and self.total_s > 0 else None

    @property
    def step_s(self) -> float | None:
        return self.total_s / self.batches if self.batches else None


def pooled(blocks: Iterable[Block]) -> Block:
    pool = Block()
    for block in blocks:
        pool.absorb(block)
    return pool


class StepLedger:
    """One process's batches, in blocks of 2**shift steps so that ranks line up by step."""

    def __init__(self, resolution: int, warm_up: int = WARM_UP_BATCHES) -> None:
        self.blocks: dict[int, Block] = {}
        self.shift = 0
        self.step_times: Counter[int] = Counter()
        self.startup_s = 0.0
        self.evaluation_s = 0.0
        self.checkpoint_s = 0.0
        self.checkpoints = 0
        self.warm_up_batches = 0
        self.warm_since: float | None = None
        self.last: StepEvent | None = None
        self.recent: deque[StepEvent] = deque(maxlen=_RECENT_BATCHES)
        self._resolution = resolution
        self._warm_up = warm_up

    def extend(self, events: Sequence[StepEvent]) -> None:
        if self.last is None:
            first = events[0]
            if first.stage != "train":  # a training batch here is warm-up as a whole
                self.startup_s += first.other_s or 0.0
                self.evaluation_s -= first.other_s or 0.0
        self.last = events[-1]
        training = [event for event in events if event.stage == "train"]
        if len(training) < len(events):
            self.evaluation_s += self._aside(e for e in events if e.stage != "train")
        if warming := training[: self._warm_up - self.warm_up_batches]:
            self.startup_s += self._aside(warming)
            self.warm_up_batches += len(warming)
            self.warm_since = warming[-1].time
            del training[: len(warming)]
        self.recent.extend(training[-_RECENT_BATCHES:])
        self._add_steady(training)

    def _aside(self, events: Iterable[StepEvent]) -> float:
        """The time of batches outside steady training, less their checkpoints."""
        seconds = 0.0
        for event in events:
            total = event.wall_s
            if total >= _SHORTEST_BATCH_S:
                seconds += total
                if event.checkpoint_s:
                    seconds -= event.checkpoint_s
                    self.checkpoint_s += event.checkpoint_s
                    self.checkpoints += 1
        return seconds

    def _add_steady(self, events: Sequence[StepEvent]) -> None:
        totals: list[float] = []
        start = 0
        while start < len(events):
            key = self._key_of(events[start].step)
            end = bisect_left(events, (key + 1) << self.shift, start + 1, key=attrgetter("step"))
            block = self._summed(events[start:end], totals)
            if key in self.blocks:
                self.blocks[key].absorb(block)
            elif block.batches:
                self.blocks[key] = block
            start = end
        totals.sort()
        start = 0
        while start < len(totals):
            step_bin = math.floor(math.log(totals[start]) * _BINS_PER_E_FOLD)
            end = bisect_left(totals, math.exp((step_bin + 1) / _BINS_PER_E_FOLD), start + 1)
            self.step_times[step_bin] += end - start
            start = end

    def _summed(self, events: Sequence[StepEvent], totals: list[float]) -> Block:
        """These batches as one block. Adds each one's time to `totals`."""
        # This loop is most of what a report costs, and it runs beside training: hence the locals.
        block, earlier = Block(), len(totals)
        samples = untimed_waits = 0
        total_s = wait_s = compute_s = backward_s = forward_and_optimizer_s = 0.0
        gpu_timed_s = gpu_idle_s = gpu_starved_s = longest_s = 0.0
        quickest_own_s = math.inf
        for event in events:
            wait = event.data_wait_s or 0.0
            own = compute = event.compute_s or 0.0
            total = wait + (event.transfer_s or 0.0) + compute + (event.other_s or 0.0)
            if total < _SHORTEST_BATCH_S:
                continue
            totals.append(total)
            samples += event.samples or 0
            total_s += total
            wait_s += wait
            compute_s += compute
            if total > longest_s:
                longest_s = total
            if event.data_wait_s is None:
                untimed_waits += 1
            if event.batch == 0:
                block.epoch_wait_s += wait
            if (backward := event.backward_s) is not None:
                own -= backward
                backward_s += backward
                forward_and_optimizer_s += (event.forward_s or 0.0) + (event.optimizer_s or 0.0)
            if own < quickest_own_s:
                quickest_own_s = own
            if (idle := event.gpu_idle_s) is not None:
                gpu_timed_s += total
                gpu_idle_s += idle
                gpu_starved_s += idle if idle < wait else wait
            if event.checkpoint_s:
                block.checkpoint_s += event.checkpoint_s
                self.checkpoints += 1
        self.checkpoint_s += block.checkpoint_s
        block.batches = len(totals) - earlier
        block.timed_waits = block.batches - untimed_waits
        block.samples, block.end = samples, events[-1].time
        block.total_s, block.wait_s, block.compute_s = total_s, wait_s, compute_s
        block.backward_s, block.forward_and_optimizer_s = backward_s, forward_and_optimizer_s
        block.gpu_timed_s, block.gpu_idle_s = gpu_timed_s, gpu_idle_s
        block.gpu_starved_s = gpu_starved_s
        block.longest_s, block.quickest_own_s = longest_s, quickest_own_s
        return block

    def _key_of(self, step: int) -> int:
        """Widens the blocks until this step's fits among them."""
        while step >> self.shift not in self.blocks and len(self.blocks) >= self._resolution:
            self.blocks = self.coarsened(self.shift + 1)
            self.shift += 1
        return step >> self.shift

    def coarsened(self, shift: int) -> dict[int, Block]:
        blocks: dict[int, Block] = {}
        for key, block in self.blocks.items():
            wider = key >> (shift - self.shift)
            if wider not in blocks:
                blocks[wider] = Block()
            blocks[wider].absorb(block)
        return blocks

    def steady(self) -> Block:
        """All training after warm-up."""
        return pooled(self.blocks.values())

    def lately(self) -> Block:
        """The last few training batches."""
        ledger = StepLedger(resolution=2, warm_up=0)
        ledger._add_steady(list(self.recent))
        return pooled(ledger.blocks.values())


def percentile(step_times: Counter[int], fraction: float) -> float:
    """Of a histogram that is not empty."""
    remaining = fraction * step_times.total()
    for step_bin in sorted(step_times):
        remaining -= step_times[step_bin]
        if remaining <= 0:
            break
    return math.exp((step_bin + 0.5) / _BINS_PER_E_FOLD)
