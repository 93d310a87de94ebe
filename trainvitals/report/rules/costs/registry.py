"""The register of costs. Each cause is one pure function in this folder."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath
from typing import NamedTuple

from trainvitals.report.aggregate.pace import SHORTEST_S
from trainvitals.report.aggregate.time_table import time_spent
from trainvitals.report.results import Cost, Where
from trainvitals.report.rules.costs.window import seconds_after_warm_up
from trainvitals.report.rules.summary import RunSummary

HOST_CAUSES = ("recompile", "gc", "checkpoint", "callback", "user_code")
# The order in which the rules run. A second that two could claim goes to the earlier.
CAUSES = (
    *("startup", "recompile", "gc", "checkpoint", "loader", "validation_loader", "callback"),
    *("user_code", "copy", "sync", "launch", "straggler", "imbalance", "pause"),
)
_FOLDER = "trainvitals.report.rules.costs"
_SMALLEST_FRAC = 0.01
LARGEST_FRAC = 0.999


class Saving(NamedTuple):
    """What a rule found, in one rank's seconds. The registry fills in the cause."""

    seconds: float
    action: str
    where: Where | None = None
    detail: str | None = None
    masked: bool = False  # removing it gains nothing until another cost has gone
    cause: str = ""


CostRule = Callable[[RunSummary, Sequence[Saving]], Iterable[Saving]]

_rules: dict[str, CostRule] = {}


def cost(rule: CostRule) -> CostRule:
    """Registers a function as the rule for the cause of its name."""
    if rule.__name__ not in CAUSES:
        raise ValueError(f"{rule.__name__} needs its place in CAUSES")
    _rules[rule.__name__] = rule
    return rule


@functools.cache
def cost_rules() -> dict[str, CostRule]:
    for module in pkgutil.iter_modules(importlib.import_module(_FOLDER).__path__):
        importlib.import_module(f"{_FOLDER}.{module.name}")
    return {cause: _rules[cause] for cause in CAUSES if cause in _rules}


def claimed_s(earlier: Iterable[Saving], *causes: str) -> float:
    """The seconds that the rules for these causes have claimed."""
    return sum(saving.seconds for saving in earlier if saving.cause in causes)


def all_costs(run: RunSummary) -> list[Cost]:
    """What the run could save, largest share first.

    Start-up is a share of the whole run, and every other cost of the time after it. A short trial
    therefore gives the same shares as the long run that it stands for.
    """
    if not run.history.main:
        return []
    claims: list[Saving] = []
    shares = []
    unclaimed_s = steady_s = seconds_after_warm_up(run)
    for cause, rule in cost_rules().items():
        for saving in list(rule(run, tuple(claims))):
            if cause == "startup":
                seconds, whole_s = saving.seconds, time_spent(run.history).wall_s
            else:
                seconds, whole_s = min(saving.seconds, unclaimed_s), steady_s
                unclaimed_s -= max(seconds, 0.0)
            if seconds <= 0 or whole_s < SHORTEST_S:
                continue
            claims.append(claim := saving._replace(cause=cause, seconds=seconds))
            shares.append((claim, whole_s))
    return ranked(shares)


def ranked(shares: Iterable[tuple[Saving, float]]) -> list[Cost]:
    """The savings that are worth telling, largest first. Each comes with the time it is part of."""
    costs = [
        Cost(
            cause=saving.cause,
            seconds=saving.seconds,
            frac=frac,
            speedup_if_fixed=1.0 if saving.masked else 1 / (1 - frac),
            action=saving.action,
            where=saving.where,
            detail=saving.detail,
        )
        for saving, whole_s in shares
        if (frac := min(saving.seconds / whole_s, LARGEST_FRAC)) >= _SMALLEST_FRAC
    ]
    return sorted(costs, key=lambda each: -each.frac)


def describe(found: Cost) -> str:
    """A cost's name inside a sentence."""
    if found.cause == "callback" and found.detail:
        return found.detail
    if found.cause == "user_code" and (where := found.where):
        return f"{PurePath(where.file).name}:{where.line} in {where.function}"
    return {
        "gc": "garbage collection",
        "recompile": "recompilation",
        "checkpoint": "checkpoints",
        "user_code": "the script's own code",
        "pause": "long steps",
    }.get(found.cause, found.cause.replace("_", " "))
