"""Findings about what training waits for: its loader, or one of its ranks."""

from trainvitals.pipeline.events import Scalar
from trainvitals.report.aggregate.hardware import Node
from trainvitals.report.aggregate.history import ProcessAttempt
from trainvitals.report.aggregate.step_ledger import Block
from trainvitals.report.rules.loader_advice import LoaderAdvice, advise, advise_on_stalls
from trainvitals.report.rules.registry import Found, finding
from trainvitals.report.rules.stragglers import Laggard
from trainvitals.report.rules.summary import RunSummary
from trainvitals.report.units import duration, one_line, percent, rank_list

STARVED_FRAC = 0.15
_BUSY_UTIL_PCT = 90  # on one rank only: a GPU that spins in a collective looks busy too
_SPARE_UTIL_PCT = 1
_TAKING_TURNS = 2.0  # times the average rank's wait


def busy_util_pct(run: RunSummary) -> float | None:
    """Utilisation that shows waits on the host to cost nothing, where no GPU clock can."""
    if run.pace.all.gpu_idle_frac is not None or run.pace.world_size > 1:
        return None
    utils = [run.hardware.training_util_pct(gpu) or 0.0 for gpu in run.hardware.current_gpus]
    util_pct = min((util for util in utils if util > _SPARE_UTIL_PCT), default=0.0)
    return util_pct if util_pct >= _BUSY_UTIL_PCT else None


def can_tell(run: RunSummary) -> bool:
    """Whether the times that were measured can show what training waits for."""
    block = run.pace.all
    measured = block.data_wait_frac is not None and not block.untimed_device
    return run.pace.enough and measured and not busy_util_pct(run)


def starved_frac(run: RunSummary) -> float:
    """The share lost to the loader, once a rank with a slower one is put right."""
    laggard = run.laggard
    if laggard and laggard.cause == "loader":
        return laggard.peers_s / laggard.step_s
    return run.pace.starved_frac


def _stall_in_turns(run: RunSummary) -> bool:
    """Whether the ranks wait mostly for each other's loaders, at different steps."""
    worst = max((block.starved_frac for block in run.pace.by_rank.values()), default=0.0)
    return run.pace.starved_frac > worst * _TAKING_TURNS


def loader_advice(run: RunSummary, process: ProcessAttempt, block: Block) -> LoaderAdvice:
    if _stall_in_turns(run) and block.epoch_wait_s <= block.wait_s / 2:
        return advise_on_stalls(process.loader)
    return advise(block, process.loader, node_of(run, process))


def node_of(run: RunSummary, process: ProcessAttempt) -> Node | None:
    return next((node for node in run.hardware.polled_nodes if node.host == process.host), None)


@finding("Starved of data")
def starved(run: RunSummary) -> Found | None:
    if not can_tell(run) or starved_frac(run) < STARVED_FRAC:
        return None
    pace, first = run.pace, run.history.main[0]
    evidence: dict[str, Scalar | None] = {"data_wait_frac": pace.all.data_wait_frac}
    subject = "Training waits"
    if pace.all.gpu_idle_frac is not None:
        evidence["gpu_starved_frac"] = pace.all.starved_frac
        subject = "The GPU waits"
    alone = len(pace.by_rank) == 1 < pace.world_size
    if alone:
        subject = f"Rank {first.rank} waits"
    message = f"{subject} for data {percent(starved_frac(run))} of the time."
    if _stall_in_turns(run):
        message = (
            f"The ranks wait for data {percent(starved_frac(run))} of the time. Each one's own "
            f"loader costs {percent(pace.all.starved_frac)}, but they stall at different steps, "
            "and every stall holds up all of them."
        )
    if not alone and (speedup := pace.speedup_if_fed):
        evidence["speedup_if_fed"] = speedup
        message += f" It would run about {speedup:.1f}x as fast if the loader kept up."
    return Found(message, loader_advice(run, first, pace.all).text, evidence)


@finding("Slow rank", live="never")
def straggler(run: RunSummary) -> Found | None:
    laggard = run.laggard if can_tell(run) else None
    if laggard is None or laggard.cause == "pauses":
        return None
    if laggard.cause == "compute":
        if laggard.slowdown is not None:
            return _slow_gpu(run, laggard, laggard.slowdown)
        action = "Check that rank for larger batches, a throttled or shared GPU, or busy CPUs."
        return _lagging(run, laggard, "computes slowly: outside the backward pass it takes", action)
    advice = loader_advice(run, laggard.process, run.pace.by_rank[laggard.process.rank])
    action = f"Check that rank's storage and its share of the data. {advice.text}"
    return _lagging(run, laggard, "has a slow loader: it waits", action)


@finding("A rank keeps pausing", live="never")
def rank_pauses(run: RunSummary) -> Found | None:
    laggard = run.laggard if can_tell(run) else None
    if laggard is None or laggard.cause != "pauses":
        return None
    action = "If it saves checkpoints or logs there, do so less often or in the background."
    return _lagging(run, laggard, "pauses outside the model for", action)


def _who(run: RunSummary, process: ProcessAttempt) -> str:
    if process.host and len(run.hardware.nodes) > 1:
        return f"Rank {process.rank} on {one_line(process.host, 60)}"
    return f"Rank {process.rank}"


def _slow_gpu(run: RunSummary, laggard: Laggard, slowdown: float) -> Found:
    message = (
        f"{_who(run, laggard.process)} has a slow GPU: the same work takes {slowdown:.2f} times as "
        f"long there, which costs every rank about {percent(laggard.cost_frac)} of its time."
    )
    action = "Check that GPU's clocks and temperature, and whether it is shared, or avoid the node."
    return _found(laggard, message, action)


def _lagging(run: RunSummary, laggard: Laggard, does: str, action: str) -> Found:
    message = (
        f"{_who(run, laggard.process)} {does} {duration(laggard.own_s)} a batch against "
        f"{duration(laggard.peers_s)} elsewhere, which costs every rank "
        f"{percent(laggard.cost_frac)} of its time."
    )
    return _found(laggard, message, action)


def _found(laggard: Laggard, message: str, action: str) -> Found:
    if spell := laggard.spell:
        message = f"From about step {spell[0]} to {spell[-1]}, r{message[1:]}"
    if laggard.others:
        message += f" The same holds for {rank_list(laggard.others)}."
    evidence: dict[str, Scalar | None] = {
        "rank": laggard.process.rank,
        "cause": laggard.cause,
        "own_s": laggard.own_s,
        "peers_s": laggard.peers_s,
        "step_s": laggard.step_s,
        "slowdown": laggard.slowdown,
        "step": spell[0] if spell else None,
    }
    return Found(message, action, evidence)
