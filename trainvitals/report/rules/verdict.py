"""What limits the speed of training."""

from dataclasses import dataclass, field

from trainvitals.pipeline.events import Scalar
from trainvitals.report.aggregate.hardware import Hardware, Node
from trainvitals.report.aggregate.history import History, ProcessAttempt
from trainvitals.report.aggregate.pace import FEWEST_BATCHES, SHORTEST_S, Pace
from trainvitals.report.aggregate.step_ledger import WARM_UP_BATCHES
from trainvitals.report.results import Finding, Verdict
from trainvitals.report.rules.findings import slow_checkpoints
from trainvitals.report.rules.loader_advice import LoaderAdvice, advise
from trainvitals.report.rules.stragglers import Laggard, find_laggard
from trainvitals.report.units import duration, one_line, percent, plural, rank_list

_STARVED_FRAC = 0.15
_OVERHEAD_FRAC = 0.3
_BUSY_UTIL_PCT = 90  # on one rank only: a GPU that spins in a collective looks busy too
_SPARE_UTIL_PCT = 1


@dataclass
class Judgement:
    verdict: Verdict
    summary: str
    advice: str | None = None
    advised_num_workers: int | None = None
    straggler: Laggard | None = None
    gpus_kept_busy: bool = False  # waits on the host cost nothing
    findings: list[Finding] = field(default_factory=list)


def judge(history: History, pace: Pace, hardware: Hardware) -> Judgement:
    if not pace.enough:
        return _too_little(history, pace)
    if not pace.all.timed_waits:
        return Judgement("inconclusive", "The time spent waiting for data was not measured.")
    utils = [hardware.training_util_pct(gpu) or 0.0 for gpu in hardware.current_gpus]
    # Utilisation stands in where the GPU's own clock did not time the steps.
    util_pct = min((util for util in utils if util > _SPARE_UTIL_PCT), default=0.0)
    if util_pct >= _BUSY_UTIL_PCT and pace.all.gpu_idle_frac is None and pace.world_size == 1:
        summary = f"The GPU was {util_pct:.0f}% busy during training."
        return Judgement("compute_bound", summary, gpus_kept_busy=True)

    judgement = _by_overhead(history, pace)
    laggard = _latest_laggard(history)
    straggler = laggard if laggard and laggard.cause != "pauses" else None
    starved = pace.all.starved_frac
    if straggler and straggler.cause == "loader":  # what is left once that rank is put right
        starved = straggler.peers_s / straggler.step_s
    findings, advised = [], None
    if starved >= _STARVED_FRAC:
        stay = history.main[0]
        advice = advise(pace.all, stay.loader, _node_of(stay, hardware))
        findings.append(finding := _starved(history, pace, advice))
        advised = advice.num_workers
        if judgement.verdict != "overhead_bound" or starved >= pace.all.overhead_frac:
            judgement = Judgement("input_bound", finding.message, finding.action)
    if laggard:
        findings.append(finding := _lagging(laggard, pace, hardware))
        if straggler and (judgement.verdict != "input_bound" or straggler.cost_frac >= starved):
            judgement = Judgement("straggler", finding.message, finding.action)
    judgement.advised_num_workers = advised
    judgement.straggler = straggler
    judgement.findings = findings
    return judgement


def _too_little(history: History, pace: Pace) -> Judgement:
    if not history.judged:
        return Judgement(
            "inconclusive",
            "No training steps were recorded.",
            None
            if any(stay.steps.last for stay in history.stays)
            else "Steps are timed by `VitalsMonitor` in Lightning, and by `agent.steps(loader)` "
            "in a plain loop.",
        )
    return Judgement(
        "inconclusive",
        f"Too little training to judge: {plural(pace.batches, 'batch', 'batches')} in "
        f"{duration(pace.seconds)} after the {WARM_UP_BATCHES} of warm-up.",
        f"A verdict needs {FEWEST_BATCHES} batches and {SHORTEST_S:g} s after warm-up.",
    )


def _by_overhead(history: History, pace: Pace) -> Judgement:
    """The verdict if neither the loader nor a straggler is to blame."""
    blocks = pace.by_rank.values()
    on_gpu = pace.all.gpu_idle_frac is not None
    overhead = min(block.overhead_frac for block in blocks)
    saving = max(block.share(block.checkpoint_s) for block in blocks)
    if saving >= _OVERHEAD_FRAC and (not on_gpu or overhead >= _OVERHEAD_FRAC):
        if slow := next(slow_checkpoints(history), None):
            return Judgement("overhead_bound", slow.message, slow.action)
        summary = f"Saving checkpoints takes {percent(saving)} of the training time."
        return Judgement("overhead_bound", summary, "Save less often.")
    if overhead < _OVERHEAD_FRAC:
        busy = 1 - pace.all.starved_frac - pace.all.overhead_frac
        subject = "The GPU is at work for" if on_gpu else "The model's own work takes"
        return Judgement(
            "compute_bound",
            f"{subject} {percent(busy)} of the training time, and the loader costs "
            f"{percent(pace.all.starved_frac)}.",
        )
    if pace.world_size > 1 and not on_gpu:
        return Judgement(
            "inconclusive",
            f"{percent(overhead)} of the training time passes between batches, which with several "
            "ranks may be logging and callbacks or may be waiting for the others.",
            "Run one rank alone to tell them apart.",
        )
    subject = "The GPU idles for" if on_gpu else "Logging, callbacks and the loop itself take"
    return Judgement(
        "overhead_bound",
        f"{subject} {percent(overhead)} of the training time, between batches and not for data.",
        "Log less often, look for a slow callback, or do more in each step with a larger batch.",
    )


def _latest_laggard(history: History) -> Laggard | None:
    """A requeue may move the ranks to other nodes, so attempts are not pooled."""
    for ranks in reversed(history.judged):
        if any(stay.steps.steady().batches >= FEWEST_BATCHES for stay in ranks):
            return find_laggard(ranks)
    return None


def _node_of(stay: ProcessAttempt, hardware: Hardware) -> Node | None:
    return next((node for node in hardware.watched_nodes if node.host == stay.host), None)


def _starved(history: History, pace: Pace, advice: LoaderAdvice) -> Finding:
    evidence: dict[str, Scalar] = {"data_wait_frac": pace.all.share(pace.all.wait_s)}
    subject = "Training waits"
    if pace.all.gpu_idle_frac is not None:
        evidence["gpu_starved_frac"] = pace.all.starved_frac
        subject = "The GPU waits"
    alone = len(pace.by_rank) == 1 < pace.world_size
    if alone:
        subject = f"Rank {history.main[0].rank} waits"
    message = f"{subject} for data {percent(pace.all.starved_frac)} of the time."
    if not alone and (speedup := pace.speedup_if_fed):
        evidence["speedup_if_fed"] = speedup
        message += f" It would run about {speedup:.1f}x as fast if the loader kept up."
    return Finding(code="starved", message=message, action=advice.text, evidence=evidence)


def _lagging(laggard: Laggard, pace: Pace, hardware: Hardware) -> Finding:
    stay = laggard.stay
    who = f"Rank {stay.rank}"
    if stay.host and len(hardware.nodes) > 1:
        who += f" on {one_line(stay.host, 60)}"
    times = f"{duration(laggard.own_s)} a batch against {duration(laggard.peers_s)} elsewhere"
    cost = f"which costs every rank {percent(laggard.cost_frac)} of its time"
    if laggard.cause == "loader":
        message = f"{who} has a slow loader: it waits {times}, {cost}."
        advice = advise(pace.by_rank[stay.rank], stay.loader, _node_of(stay, hardware))
        action = f"Check that rank's storage and its share of the data. {advice.text}"
    elif laggard.cause == "compute":
        message = f"{who} computes slowly: outside the backward pass it takes {times}, {cost}."
        action = "Check that rank for larger batches, a throttled or shared GPU, or busy CPUs."
    else:
        message = f"{who} pauses outside the model for {times}, {cost}."
        action = "If it saves checkpoints or logs there, do so less often or in the background."
    if laggard.others:
        message += f" The same holds for {rank_list(laggard.others)}."
    return Finding(
        code="rank_pauses" if laggard.cause == "pauses" else "straggler",
        message=message,
        action=action,
        evidence={
            "rank": stay.rank,
            "cause": laggard.cause,
            "own_s": laggard.own_s,
            "peers_s": laggard.peers_s,
            "step_s": laggard.step_s,
        },
    )
