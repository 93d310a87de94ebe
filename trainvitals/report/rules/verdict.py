"""What limits the speed of training."""

from dataclasses import dataclass

from trainvitals.report.aggregate.history import History
from trainvitals.report.aggregate.pace import FEWEST_BATCHES, SHORTEST_S, Pace
from trainvitals.report.aggregate.step_ledger import WARM_UP_BATCHES
from trainvitals.report.results import Verdict
from trainvitals.report.rules.findings import waiting
from trainvitals.report.rules.findings.checkpoints import slow_checkpoints
from trainvitals.report.rules.stragglers import Laggard
from trainvitals.report.rules.summary import RunSummary
from trainvitals.report.units import duration, percent, plural

_OVERHEAD_FRAC = 0.3


@dataclass
class Judgement:
    """The verdict, with its words and what follows from it."""

    verdict: Verdict
    summary: str
    advice: str | None = None
    advised_num_workers: int | None = None
    straggler: Laggard | None = None
    gpus_kept_busy: bool = False  # waits on the host cost nothing


def judge(run: RunSummary) -> Judgement:
    pace = run.pace
    if not pace.enough:
        return _too_little(run.history, pace)
    if pace.all.data_wait_frac is None:
        return Judgement(
            "inconclusive",
            "The time spent waiting for data was not measured.",
            "If the loop loads its own data, do that inside `with agent.recorder.fetching():`.",
        )
    if util_pct := waiting.busy_util_pct(run):
        summary = f"The GPU was {util_pct:.0f}% busy during training."
        return Judgement("compute_bound", summary, gpus_kept_busy=True)

    judgement, starved_frac, advised = _by_overhead(run), waiting.starved_frac(run), None
    if found := waiting.starved(run):
        advised = waiting.loader_advice(run, run.history.main[0], pace.all).num_workers
        if judgement.verdict != "overhead_bound" or starved_frac >= pace.all.overhead_frac:
            judgement = Judgement("input_bound", found.message, found.action)
    if (found := waiting.straggler(run)) and run.laggard:
        if judgement.verdict != "input_bound" or run.laggard.cost_frac >= starved_frac:
            judgement = Judgement("straggler", found.message, found.action)
        judgement.straggler = run.laggard
    judgement.advised_num_workers = advised
    return judgement


def _too_little(history: History, pace: Pace) -> Judgement:
    if not history.judged:
        return Judgement(
            "inconclusive",
            "No training steps were recorded.",
            None
            if any(process.steps.last for process in history.processes)
            else "Steps are timed by `VitalsMonitor` in Lightning, and by `agent.steps(loader)` "
            "in a plain loop.",
        )
    return Judgement(
        "inconclusive",
        f"Too little training to judge: {plural(pace.batches, 'batch', 'batches')} in "
        f"{duration(pace.seconds)} after the {WARM_UP_BATCHES} of warm-up.",
        f"A verdict needs {FEWEST_BATCHES} batches and {SHORTEST_S:g} s after warm-up.",
    )


def _by_overhead(run: RunSummary) -> Judgement:
    """The verdict if neither the loader nor a straggler is to blame."""
    pace = run.pace
    if not pace.all.compute_s:
        return Judgement("inconclusive", "The time spent in the model was not measured.")
    blocks = pace.by_rank.values()
    on_gpu = pace.all.gpu_idle_frac is not None
    overhead = min(block.overhead_frac for block in blocks)
    saving = max(block.share(block.checkpoint_s) for block in blocks)
    if saving >= _OVERHEAD_FRAC and (not on_gpu or overhead >= _OVERHEAD_FRAC):
        if slow := slow_checkpoints(run):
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
