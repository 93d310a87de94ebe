"""Findings about what changes in the course of a run: its metrics, and its speed."""

import math
from collections.abc import Callable
from itertools import accumulate
from statistics import median, quantiles
from typing import NamedTuple

from trainvitals.report.aggregate.step_ledger import Block, StepLedger, pooled
from trainvitals.report.rules.registry import Found, finding
from trainvitals.report.rules.summary import RunSummary
from trainvitals.report.units import duration, one_line

_FEWEST_BLOCKS = 8  # on each side of a slowdown
_FEWEST_BATCHES = 15
_SHORTEST_S = 1.0
_SLOWER = 1.3
_CLEAR_OF_NOISE = 1.15  # the quick steps after it, over the slow ones before

_PARTS: dict[str, tuple[Callable[[Block], float], str]] = {
    "data wait": (
        lambda block: block.parts()[0],
        "Look at the storage, and at what the loader reads from that step on.",
    ),
    "compute": (
        lambda block: block.parts()[1],
        "Look for longer samples, unfrozen layers, a throttled GPU or another job on the node.",
    ),
    "checkpoints": (lambda block: block.checkpoint_s, "Look at the disk that they are saved to."),
    "the time between batches": (
        lambda block: block.total_s - sum(block.parts()) - block.checkpoint_s,
        "Look for a callback or a logger whose work grows.",
    ),
}


@finding("A metric is not finite")
def non_finite_metric(run: RunSummary) -> Found | None:
    """A gradient norm that overflows now and then is how mixed precision works, so it is let be."""
    lapses = [
        (name, lapse, "loss" in name.lower())
        for process in run.history.main
        for name, lapse in process.metrics.non_finite.items()
        if not lapse.placeholder and (lapse.lasts or "loss" in name.lower())
    ]
    if not lapses:
        return None
    name, lapse, is_loss = min(lapses, key=lambda e: (not e[1].lasts, not e[2], e[1].step or 0))
    at = "" if lapse.step is None else f" at step {lapse.step}"
    course = "has not recovered" if lapse.lasts else "later recovered"
    others = len({other for other, _, _ in lapses}) - 1
    return Found(
        f'"{one_line(name, 60)}" became {lapse.value}{at}, and {course}.'
        + f" {others} more did too." * bool(others),
        "Resume from before that step with a lower learning rate or gradient clipping, and check "
        "that step's data."
        if is_loss
        else "Check how it is computed, for a division by zero or an empty batch.",
        {"metric": name, "step": lapse.step, "value": lapse.value},
        "critical" if is_loss and lapse.lasts else "warning",
    )


@finding("Training slowed down")
def slowdown(run: RunSummary) -> Found | None:
    if not run.history.main:
        return None
    ledger = run.history.main[0].steps
    keys = sorted(ledger.blocks)
    blocks = [ledger.blocks[key] for key in keys]
    if len(blocks) < 2 * _FEWEST_BLOCKS:
        return None
    # For each sample where they are counted, since a batch that grows is no slowdown.
    counted = all(block.samples for block in blocks)
    times = [block.total_s / (block.samples if counted else block.batches) for block in blocks]
    split = _best_split([math.log(seconds) for seconds in times])
    before, after = pooled(blocks[:split]), pooled(blocks[split:])
    if (
        min(before.batches, after.batches) < _FEWEST_BATCHES
        or after.total_s < _SHORTEST_S
        or median(times[split:]) < _SLOWER * median(times[:split])
        or median(times[-_FEWEST_BLOCKS:]) < _SLOWER * median(times[:split])
        or quantiles(times[split:])[0] < _CLEAR_OF_NOISE * quantiles(times[:split])[2]
    ):
        return None

    step = keys[split] << ledger.shift
    growths = [_growth(part, before, after) for part in _PARTS]
    # The other ranks wait for a slow loader or checkpoint, which looks like work of their own.
    slowed_s = after.total_s / after.batches - before.total_s / before.batches
    others = {process.rank: _halves(process.steps, step) for process in run.history.main[1:]}
    elsewhere = [
        _growth(part, *halves, rank)
        for rank, halves in others.items()
        if halves[0].batches and halves[1].batches
        for part in ("data wait", "checkpoints")
    ]
    grown = max(growths)
    if elsewhere and (largest := max(elsewhere)).seconds > slowed_s / 2:
        own_s = next(each.seconds for each in growths if each.part == largest.part)
        grown = largest if own_s < slowed_s / 2 else grown
    label = grown.part + f" on rank {grown.rank}" * bool(grown.rank)
    if len(run.history.main) > 1 and grown.part not in ("data wait", "checkpoints"):
        label += " (or waiting for another rank)"
    return Found(
        f"From about step {step}, a step takes {duration(after.step_s)} where it took "
        f"{duration(before.step_s)}. Most of that is {label}, up from {duration(grown.before_s)} "
        f"to {duration(grown.before_s + grown.seconds)}.",
        _PARTS[grown.part][1],
        {"step": step, "part": grown.part, "before_s": before.step_s, "after_s": after.step_s},
    )


class _Growth(NamedTuple):
    """How much one part of one rank's step grew."""

    seconds: float
    before_s: float
    part: str
    rank: int


def _growth(part: str, before: Block, after: Block, rank: int = 0) -> _Growth:
    before_s, after_s = (_PARTS[part][0](half) / half.batches for half in (before, after))
    return _Growth(after_s - before_s, before_s, part, rank)


def _halves(ledger: StepLedger, step: int) -> tuple[Block, Block]:
    """The batches before a step, and those from it on."""
    blocks = [(key << ledger.shift < step, block) for key, block in ledger.blocks.items()]
    return pooled(b for early, b in blocks if early), pooled(b for early, b in blocks if not early)


def _best_split(values: list[float]) -> int:
    """Where one rise in their level explains the most of the values' spread."""
    sums, count = [0.0, *accumulate(values)], len(values)

    def rise(at: int) -> float:
        later, earlier = (sums[-1] - sums[at]) / (count - at), sums[at] / at
        return (later - earlier) * math.sqrt(at * (count - at))

    return max(range(_FEWEST_BLOCKS, count - _FEWEST_BLOCKS + 1), key=rise)
