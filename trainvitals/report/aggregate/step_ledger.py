"""One process's step events, added up as they stream by."""

import math
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter

from trainvitals.pipeline.events import WARM_UP_BATCHES, GpuEvent, StepEvent
from trainvitals.report.aggregate.gpu_time import GpuSums, Idle, batch_s
from trainvitals.report.aggregate.lockstep import StepSample
from trainvitals.report.aggregate.utilisation import TrainingUtilisation

_LONGEST_WARM_UP = 1024  # batches, however many one step accumulates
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
    optimizer_s: float = 0.0
    checkpoint_s: float = 0.0
    tokens: int = 0
    token_timed_s: float = 0.0  # total_s of the batches whose tokens were counted
    padding: int = 0
    padded_positions: int = 0  # tokens and padding, of the batches that have both
    gpu: GpuSums = field(default_factory=GpuSums)
    device: str | None = None  # the accelerator; the host's times alone say little about one
    polled_s: float = 0.0  # the part of total_s over which the GPU's utilisation is known
    kernel_s: float = 0.0  # the part of polled_s in which it ran kernels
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
        self.optimizer_s += other.optimizer_s
        self.checkpoint_s += other.checkpoint_s
        self.tokens += other.tokens
        self.token_timed_s += other.token_timed_s
        self.padding += other.padding
        self.padded_positions += other.padded_positions
        self.gpu.absorb(other.gpu)
        self.device = self.device or other.device
        self.polled_s += other.polled_s
        self.kernel_s += other.kernel_s
        self.longest_s = max(self.longest_s, other.longest_s)
        self.quickest_own_s = min(self.quickest_own_s, other.quickest_own_s)
        self.end = max(self.end, other.end)

    def share(self, seconds: float) -> float:
        return seconds / self.total_s if self.total_s > 0 else 0.0

    @property
    def data_wait_frac(self) -> float | None:
        """Absent unless the wait was measured for most batches."""
        return min(self.share(self.wait_s), 1.0) if 2 * self.timed_waits > self.batches else None

    @property
    def gpu_busy_frac(self) -> float | None:
        """The share in which kernels ran, which markers alone cannot tell."""
        return self.kernel_s / self.polled_s if self.polled_s > 0 else None

    @property
    def gpu_idle_frac(self) -> float | None:
        """Without utilisation, only the time between batches."""
        if (busy_frac := self.gpu_busy_frac) is not None:
            return 1 - busy_frac
        return min(self.gpu.outside_s / self.gpu.total_s, 1.0) if self.gpu.total_s > 0 else None

    @property
    def idle(self) -> Idle | None:
        """What the GPU's idle time was lost to, if anything measured it."""
        if self.gpu.total_s > 0:
            return self.gpu.idle(self.gpu_busy_frac)
        if self.polled_s > 0:  # with no markers, the host's waits say where the idle time lies
            outside_s, wait_s = self.total_s - self.compute_s, self.wait_s
            host = GpuSums(total_s=self.total_s, outside_s=outside_s)
            host.fetch_s = host.starved_s = wait_s
            return host.idle(self.gpu_busy_frac)
        return None

    @property
    def shown_wait_frac(self) -> float | None:
        """The data wait for a live view: on an accelerator, only what that waited."""
        if self.data_wait_frac is None or self.untimed_device:
            return None
        return self.starved_frac

    @property
    def untimed_device(self) -> str | None:
        """The accelerator, if nothing tells when it worked."""
        return self.device if self.idle is None else None

    @property
    def starved_frac(self) -> float:
        """The share of the time that a loader which kept up would save."""
        return self.share(self.wait_s) if (idle := self.idle) is None else idle.loader

    @property
    def overhead_frac(self) -> float:
        """The share lost between batches to anything but the loader."""
        if (idle := self.idle) is not None:
            return idle.between
        return self.share(self.total_s - self.wait_s - self.compute_s)

    def parts(self) -> tuple[float, float]:
        """The seconds of data wait and of compute, on the GPU's clock where there is one."""
        if (idle := self.idle) is None:
            return self.wait_s, self.compute_s
        wait_s = min(idle.loader * self.total_s, self.total_s - self.checkpoint_s)
        other_frac = idle.between + idle.copy + (idle.inside or 0.0)
        other_s = max(other_frac * self.total_s, self.checkpoint_s)
        return wait_s, max(self.total_s - wait_s - other_s, 0.0)

    @property
    def backward_per_batch_s(self) -> float | None:
        if self.gpu.batches:
            return self.gpu.backward_s / self.gpu.phased if self.gpu.phased else None
        return self.backward_s / self.batches if self.backward_s else None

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
        self.sample = StepSample()
        self._utilisation = TrainingUtilisation()
        self._interrupted = True
        self._resumed = Block()  # the first steady batch after each validation
        self._warming_step: int | None = None
        self._resolution = resolution
        self._warm_up = warm_up

    def extend(self, events: Sequence[StepEvent]) -> None:
        if self.last is None:
            first = events[0]
            if first.stage != "train":  # a training batch here is warm-up as a whole
                self.startup_s += first.other_s or 0.0
                self.evaluation_s -= first.other_s or 0.0
        self.last = events[-1]
        steady: list[StepEvent] = []
        for stage, group in groupby(events, attrgetter("stage")):
            batches = list(group)
            if stage != "train":
                self.evaluation_s += self._aside(batches)
                self._interrupted = True
            elif batches := self._past_warm_up(batches):
                if self._interrupted:
                    self._interrupted = False
                    self._utilisation.begin_span(batches[0].time)
                    self._resumed.batches += 1
                    self._resumed.total_s += batch_s(batches[0])
                self._utilisation.extend_span(batches[-1].time)
                steady += batches
        self.recent.extend(steady[-_RECENT_BATCHES:])
        self.sample.extend(steady)
        self._add_steady(steady)

    def add_polls(self, polls: Iterable[GpuEvent]) -> None:
        self._utilisation.add(polls)

    def _past_warm_up(self, batches: list[StepEvent]) -> list[StepEvent]:
        """Warm-up ends with a whole step, since a step's first batch may wait for all of them."""
        for count, event in enumerate(batches):
            same_step = event.step == self._warming_step and self.warm_up_batches < _LONGEST_WARM_UP
            if self.warm_up_batches >= self._warm_up and not same_step:
                self._warming_step = None
                return batches[count:]
            self.startup_s += self._aside([event])
            self.warm_up_batches += 1
            self.warm_since, self._warming_step = event.time, event.step
            self._interrupted = False
            self._utilisation.begin_span(event.time)
        return []

    def _aside(self, events: Iterable[StepEvent]) -> float:
        """The time of batches outside steady training, less their checkpoints."""
        seconds = 0.0
        for event in events:
            total = batch_s(event)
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
        optimizer_s = longest_s = 0.0
        quickest_own_s = math.inf
        for event in events:
            wait = event.data_wait_s or 0.0
            own = compute = event.compute_s or 0.0
            total = wait + (event.transfer_s or 0.0) + compute + (event.other_s or 0.0)
            if event.gpu_busy_s is not None:
                total = batch_s(event)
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
            optimizer_s += event.optimizer_s or 0.0
            if own < quickest_own_s:
                quickest_own_s = own
            if (tokens := event.tokens) is not None:
                block.tokens += tokens
                block.token_timed_s += total
                if (padding := event.padding) is not None:
                    block.padding += padding
                    block.padded_positions += tokens + padding
            if event.checkpoint_s:
                block.checkpoint_s += event.checkpoint_s
                self.checkpoints += 1
        self.checkpoint_s += block.checkpoint_s
        block.batches = len(totals) - earlier
        block.timed_waits = block.batches - untimed_waits
        block.samples, block.end = samples, events[-1].time
        block.total_s, block.wait_s, block.compute_s = total_s, wait_s, compute_s
        block.backward_s, block.forward_and_optimizer_s = backward_s, forward_and_optimizer_s
        block.optimizer_s, block.device = optimizer_s, events[-1].device
        block.gpu.extend(events)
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
        block = pooled(self.blocks.values())
        if (busy_frac := self._busy_frac(block)) is not None:
            block.polled_s, block.kernel_s = block.total_s, block.total_s * busy_frac
        return block

    def _busy_frac(self, block: Block) -> float | None:
        kind, _, index = (block.device or "").partition(":")
        polled_batches = block.batches - self._resumed.batches
        if polled_batches <= 0 or not (kind == "cuda" or block.gpu.batches):
            return None
        if (share := self._utilisation.mean(int(index) if index.isdecimal() else None)) is None:
            return None
        # No reading covers the first batch after a validation alone. It often waits longer, for
        # workers or a checkpoint, but it has as much work as any other.
        kernel_s = share * (block.total_s - self._resumed.total_s) * block.batches / polled_batches
        return min(max(block.share(kernel_s), 0.0), 1.0)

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
    return seconds_at(step_bin)


def seconds_at(step_bin: int) -> float:
    """The middle of one of the histogram's bins."""
    return math.exp((step_bin + 0.5) / _BINS_PER_E_FOLD)
