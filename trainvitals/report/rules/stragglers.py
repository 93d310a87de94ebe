"""Finds the rank that the others wait for.

Collectives make every rank's step equally long, so only the phases that wait for no other rank
can tell: the loader, and compute outside the backward pass.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Literal

from trainvitals.report.aggregate.history import ProcessAttempt
from trainvitals.report.aggregate.step_ledger import Block

_MOST_BLOCKS = 20
_FEWEST_BLOCKS = 6
_SMALLEST_STEP_FRAC = 0.05
_SMALLEST_PHASE_FRAC = 0.15
_SMALLEST_EXCESS_S = 0.0005
_SMALLEST_PAUSE_FRAC = 0.1

PhaseTime = Callable[[Block], float]


@dataclass(frozen=True)
class Laggard:
    """A rank that the others wait for."""

    process: ProcessAttempt
    cause: Literal["loader", "compute", "pauses"]
    own_s: float  # a batch, in that phase
    peers_s: float
    step_s: float
    others: list[int]  # further ranks that lag in the same way

    @property
    def cost_frac(self) -> float:
        return (self.own_s - self.peers_s) / self.step_s


def _loading(block: Block) -> float:
    return block.starved_frac * block.total_s / block.batches


def _computing(block: Block) -> float:
    return (block.compute_s - block.backward_s) / block.batches


def _computing_at_best(block: Block) -> float:
    return block.quickest_own_s


def _in_model(block: Block) -> float:
    return (block.forward_and_optimizer_s + block.backward_s) / block.batches


def _outside_model(block: Block) -> float:
    return (block.total_s - block.wait_s - block.checkpoint_s) / block.batches - _in_model(block)


def find_laggard(ranks: Sequence[ProcessAttempt]) -> Laggard | None:
    """The loader comes first, since the others may absorb its delay in their forward pass."""
    processes = [process for process in ranks if process.steps.blocks]
    rows = _aligned(processes) if len(processes) > 1 else []
    if not rows or len(rows[0]) < _FEWEST_BLOCKS:
        return None
    step_s = median(fmean(b.total_s / b.batches for b in row) for row in rows)
    least_s = max(step_s * _SMALLEST_STEP_FRAC, _SMALLEST_EXCESS_S)
    # With more ranks, more of them stand out by chance.
    sigmas = 2.5 + math.sqrt(2 * math.log(len(processes)))

    def worst(
        cause: Literal["loader", "compute", "pauses"], phase: PhaseTime, slow: list[int]
    ) -> Laggard:
        own = [fmean(map(phase, row)) for row in rows]
        first = max(slow, key=own.__getitem__)
        peers_s = median(own[:first] + own[first + 1 :])
        others = [processes[index].rank for index in slow if index != first]
        return Laggard(processes[first], cause, own[first], peers_s, step_s, others)

    if slow := _outliers(rows, _loading, least_s, sigmas):
        return worst("loader", _loading, slow)
    if slow := _outliers(rows, _computing, least_s, sigmas):
        # A pause now and then, as for a checkpoint, leaves a rank's quickest batches as they were.
        at_best = _excesses(rows, _computing_at_best)
        if slow := [index for index in slow if median(at_best[index]) >= least_s / 2]:
            return worst("compute", _computing, slow)
    if all(block.backward_s for row in rows for block in row):
        outside, inside = _excesses(rows, _outside_model), _excesses(rows, _in_model)
        pause_s = max(step_s * _SMALLEST_PAUSE_FRAC, _SMALLEST_EXCESS_S)
        slow = [
            index
            for index in range(len(rows))
            if fmean(outside[index]) >= pause_s
            and fmean(inside[index]) <= -pause_s / 2
            and sum(excess >= pause_s for excess in outside[index]) > 1
        ]
        if slow:
            return worst("pauses", _outside_model, slow)
    return None


def _aligned(processes: Sequence[ProcessAttempt]) -> list[list[Block]]:
    """For each rank, its blocks of the steps that all ranks have."""
    shift = max(process.steps.shift for process in processes)
    while len(processes[0].steps.coarsened(shift)) > _MOST_BLOCKS:
        shift += 1
    blocks = [process.steps.coarsened(shift) for process in processes]
    common = sorted(set(blocks[0]).intersection(*blocks[1:]))
    return [[own[key] for key in common] for own in blocks]


def _excesses(rows: Sequence[Sequence[Block]], phase: PhaseTime) -> list[list[float]]:
    """For each rank and block, how much longer the phase took than on the other ranks."""
    times = [[phase(block) for block in row] for row in rows]
    usual = [median(column) for column in zip(*times, strict=True)]
    peers = times[::-1] if len(times) == 2 else [usual] * len(times)
    return [
        [own - other for own, other in zip(row, others, strict=True)]
        for row, others in zip(times, peers, strict=True)
    ]


def _outliers(
    rows: Sequence[Sequence[Block]], phase: PhaseTime, least_s: float, sigmas: float
) -> list[int]:
    """The ranks whose excess is large enough to matter, and too regular to be chance."""
    found = []
    for index, excesses in enumerate(_excesses(rows, phase)):
        kept = sorted(excesses)[1:-1]  # one recompilation or hiccup decides nothing
        excess = fmean(kept)
        peers_s = fmean(map(phase, rows[index])) - fmean(excesses)
        if excess < max(least_s, peers_s * _SMALLEST_PHASE_FRAC):
            continue
        # Yuen's standard error for a trimmed mean.
        clipped = [kept[0], *kept, kept[-1]]
        centre = fmean(clipped)
        spread = sum((value - centre) ** 2 for value in clipped)
        if excess >= sigmas * math.sqrt(spread / (len(kept) * (len(kept) - 1))):
            found.append(index)
    return found
