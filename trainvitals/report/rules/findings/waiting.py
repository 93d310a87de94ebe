"""Findings about what training waits for: its loader, or one of its ranks."""

from trainvitals.pipeline.events import Scalar
from trainvitals.report.aggregate.history import ProcessAttempt
from trainvitals.report.aggregate.step_ledger import Block
from trainvitals.report.rules.loader_advice import LoaderAdvice, advise
from trainvitals.report.rules.registry import Found, finding
from trainvitals.report.rules.stragglers import Laggard
from trainvitals.report.rules.summary import RunSummary
from trainvitals.report.units import duration, one_line, percent, rank_list

_STARVED_FRAC = 0.15
_BUSY_UTIL_PCT = 90  # on one rank only: a GPU that spins in a collective looks busy too
_SPARE_UTIL_PCT = 1


def busy_util_pct(run: RunSummary) -> float | None:
    """Utilisation that shows waits on the host to cost nothing, where no GPU clock can."""
    if run.pace.all.gpu_idle_frac is not None or run.pace.world_size > 1:
        return None
    utils = [run.hardware.training_util_pct(gpu) or 0.0 for gpu in run.hardware.current_gpus]
    util_pct = min((util for util in utils if util > _SPARE_UTIL_PCT), default=0.0)
    return util_pct if util_pct >= _BUSY_UTIL_PCT else None


def _can_tell(run: RunSummary) -> bool:
    return run.pace.enough and run.pace.all.data_wait_frac is not None and not busy_util_pct(run)


def starved_frac(run: RunSummary) -> float:
    """The share lost to the loader, once a rank with a slower one is put right."""
    laggard = run.laggard
    if laggard and laggard.cause == "loader":
        return laggard.peers_s / laggard.step_s
    return run.pace.all.starved_frac


def loader_advice(run: RunSummary, process: ProcessAttempt, block: Block) -> LoaderAdvice:
    nodes = (node for node in run.hardware.polled_nodes if node.host == process.host)
    return advise(block, process.loader, next(nodes, None))


@finding("Starved of data")
def starved(run: RunSummary) -> Found | None:
    if not _can_tell(run) or starved_frac(run) < _STARVED_FRAC:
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
    message = f"{subject} for data {percent(pace.all.starved_frac)} of the time."
    if not alone and (speedup := pace.speedup_if_fed):
        evidence["speedup_if_fed"] = speedup
        message += f" It would run about {speedup:.1f}x as fast if the loader kept up."
    return Found(message, loader_advice(run, first, pace.all).text, evidence)


@finding("Slow rank", live="never")
def straggler(run: RunSummary) -> Found | None:
    laggard = run.laggard if _can_tell(run) else None
    if laggard is None or laggard.cause == "pauses":
        return None
    if laggard.cause == "compute":
        action = "Check that rank for larger batches, a throttled or shared GPU, or busy CPUs."
        return _lagging(run, laggard, "computes slowly: outside the backward pass it takes", action)
    advice = loader_advice(run, laggard.process, run.pace.by_rank[laggard.process.rank])
    action = f"Check that rank's storage and its share of the data. {advice.text}"
    return _lagging(run, laggard, "has a slow loader: it waits", action)


@finding("A rank keeps pausing", live="never")
def rank_pauses(run: RunSummary) -> Found | None:
    laggard = run.laggard if _can_tell(run) else None
    if laggard is None or laggard.cause != "pauses":
        return None
    action = "If it saves checkpoints or logs there, do so less often or in the background."
    return _lagging(run, laggard, "pauses outside the model for", action)


def _lagging(run: RunSummary, laggard: Laggard, does: str, action: str) -> Found:
    process = laggard.process
    who = f"Rank {process.rank}"
    if process.host and len(run.hardware.nodes) > 1:
        who += f" on {one_line(process.host, 60)}"
    message = (
        f"{who} {does} {duration(laggard.own_s)} a batch against {duration(laggard.peers_s)} "
        f"elsewhere, which costs every rank {percent(laggard.cost_frac)} of its time."
    )
    if laggard.others:
        message += f" The same holds for {rank_list(laggard.others)}."
    times = {"own_s": laggard.own_s, "peers_s": laggard.peers_s, "step_s": laggard.step_s}
    return Found(message, action, {"rank": process.rank, "cause": laggard.cause, **times})
