"""What limits the speed of training."""

from dataclasses import dataclass

from trainvitals.pipeline.events import WARM_UP_BATCHES
from trainvitals.report.aggregate.gpu_time import Idle
from trainvitals.report.aggregate.history import History
from trainvitals.report.aggregate.lockstep import LONGEST_BACKWARD
from trainvitals.report.aggregate.pace import FEWEST_BATCHES, SHORTEST_S, Pace
from trainvitals.report.results import Cost, Verdict
from trainvitals.report.rules.costs.device import copy_action, launch_action
from trainvitals.report.rules.costs.registry import HOST_CAUSES, all_costs, describe
from trainvitals.report.rules.findings import waiting
from trainvitals.report.rules.findings.checkpoints import slow_checkpoints
from trainvitals.report.rules.stragglers import Laggard
from trainvitals.report.rules.summary import RunSummary
from trainvitals.report.units import duration, one_line, percent, plural

_OVERHEAD_FRAC = 0.3
IDLE_FRAC = 0.25
_NOTABLE_FRAC = 0.05
_BETWEEN_CAUSES = ("callback", "checkpoint", "gc")
_INSIDE_CAUSES = ("copy", "sync", "launch", "user_code", "gc", "recompile")
_LESS_OVERHEAD = (
    "Log less often, look for a slow callback, or do more in each step with a larger batch."
)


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
        return _without_data_wait(run)
    if util_pct := waiting.busy_util_pct(run):
        summary = f"The GPU was {util_pct:.0f}% busy during training."
        return Judgement("compute_bound", summary, gpus_kept_busy=True)

    if device := pace.all.untimed_device:
        return _untimed(device)

    idle, starved_frac, advised = pace.all.idle, waiting.starved_frac(run), None
    judgement, lost_frac = _apart_from_waiting(run, idle)
    if found := waiting.starved(run):
        advised = waiting.loader_advice(run, run.history.main[0], pace.all).num_workers
        if starved_frac >= lost_frac:
            judgement = Judgement("input_bound", found.message, found.action)
    if (found := waiting.straggler(run)) and run.laggard:
        rival = {"input_bound": starved_frac, "host_bound": lost_frac}.get(judgement.verdict, 0.0)
        if run.laggard.cost_frac >= rival:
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
            else "`trainvitals run -- python train.py` times any PyTorch script, as do "
            "`VitalsMonitor`, `HuggingFaceMonitor` and `agent.steps(loader)`.",
        )
    return Judgement(
        "inconclusive",
        f"Too little training to judge: {plural(pace.batches, 'batch', 'batches')} in "
        f"{duration(pace.seconds)} after the {WARM_UP_BATCHES} of warm-up.",
        f"A verdict needs {FEWEST_BATCHES} batches and {SHORTEST_S:g} s after warm-up.",
    )


def _without_data_wait(run: RunSummary) -> Judgement:
    """For a loop that loads its own data: a slow line, or too little time left for loading."""
    block, unknown = run.pace.all, "The time spent waiting for data was not measured"
    lines = [cost for cost in all_costs(run) if cost.cause == "user_code" and cost.where]
    if lines and (frac := sum(cost.frac for cost in lines)) >= IDLE_FRAC:
        summary = (
            f"{percent(frac)} of the time goes to the script's own code, above all to "
            f"{one_line(describe(lines[0]), 200)}."
        )
        advice = f"If that line loads data, use a DataLoader with workers. {lines[0].action}"
        return Judgement("overhead_bound", summary, advice)
    passes_frac = block.share(block.forward_and_optimizer_s + block.backward_s)
    busy_frac = block.gpu_busy_frac if block.device or block.idle else passes_frac
    if busy_frac is not None and busy_frac > 1 - IDLE_FRAC and run.laggard is None:
        work = "The GPU runs kernels for" if block.idle else "The model's own work takes"
        summary = f"{work} {percent(busy_frac)} of the training time. {unknown}."
        return Judgement("compute_bound", summary)
    advice = "If the loop loads its own data, do that inside `with agent.recorder.fetching():`."
    return Judgement("inconclusive", f"{unknown}.", advice)


def _untimed(device: str) -> Judgement:
    on_cuda = device.startswith("cuda")
    return Judgement(
        "inconclusive",
        f"Training ran on {one_line(device, 30)}, whose work "
        f"{'was not' if on_cuda else 'cannot be'} timed. The host runs ahead of such a device, so "
        "its own times do not show what training waits for.",
        "Leave `gpu_timing` on, outside any CUDA graph capture."
        if on_cuda
        else "To test the loader, train on one batch kept in memory, and compare the speeds.",
    )


def _apart_from_waiting(run: RunSummary, idle: Idle | None) -> tuple[Judgement, float]:
    """The verdict if neither the loader nor a straggler is to blame, and the share lost."""
    pace = run.pace
    if not pace.all.compute_s:
        return Judgement("inconclusive", "The time spent in the model was not measured."), 0.0
    saving = max(block.share(block.checkpoint_s) for block in pace.by_rank.values())
    if saving >= _OVERHEAD_FRAC and (idle is None or _between_frac(pace) >= _OVERHEAD_FRAC):
        summary = f"Saving checkpoints takes {percent(saving)} of the training time."
        slow = slow_checkpoints(run)
        words = (slow.message, slow.action) if slow else (summary, "Save less often.")
        return Judgement("overhead_bound", *words), pace.all.overhead_frac
    return _on_host(run) if idle is None else _on_gpu(run, idle)


def _between_frac(pace: Pace) -> float:
    """On the rank with least of it, since the others may be waiting there."""
    return min(block.overhead_frac for block in pace.by_rank.values())


def _largest(costs: list[Cost], causes: tuple[str, ...], of_frac: float) -> Cost | None:
    """The largest cost among these, if it explains a good part of what was lost."""
    return next((cost for cost in costs if cost.cause in causes and cost.frac >= of_frac / 4), None)


def _on_host(run: RunSummary) -> tuple[Judgement, float]:
    pace, overhead = run.pace, _between_frac(run.pace)
    outside = [cost for cost in all_costs(run) if cost.cause in HOST_CAUSES]
    if (outside_frac := sum(cost.frac for cost in outside)) >= max(IDLE_FRAC, overhead / 2):
        summary = (
            f"{percent(outside_frac)} of the time goes to work outside the model, above all to "
            f"{one_line(describe(outside[0]), 200)}."
        )
        return Judgement("overhead_bound", summary, outside[0].action), max(outside_frac, overhead)
    if overhead < _OVERHEAD_FRAC:
        busy = 1 - pace.starved_frac - max(pace.all.overhead_frac, outside_frac)
        summary = f"The model's own work takes {percent(max(busy, 0.0))} of the training time"
        return Judgement("compute_bound", f"{summary}, and {_loader_costs(pace)}."), 0.0
    if pace.world_size > 1:
        summary = (
            f"{percent(overhead)} of the training time passes between batches, which with several "
            "ranks may be logging and callbacks or may be waiting for the others."
        )
        return Judgement("inconclusive", summary, "Run one rank alone to tell them apart."), 0.0
    summary = (
        f"Logging, callbacks and the loop itself take {percent(overhead)} of the training time, "
        "between batches and not for data."
    )
    return Judgement("overhead_bound", summary, _LESS_OVERHEAD), overhead


def _on_gpu(run: RunSummary, idle: Idle) -> tuple[Judgement, float]:
    pace = run.pace
    between, inside = _between_frac(pace), idle.copy + (idle.inside or 0.0)
    lost = idle.loader + between + inside
    if lost < IDLE_FRAC:
        return _well_supplied(run, idle), 0.0
    costs = all_costs(run)
    if between > inside:
        summary = (
            f"The GPU idles for {percent(between)} of the training time, between batches and not "
            "for data."
        )
        found = _largest(costs, _BETWEEN_CAUSES, between)
        advice = found.action if found else _LESS_OVERHEAD
        return Judgement("overhead_bound", summary, advice), between
    if (busy := pace.all.gpu_busy_frac) is None:
        summary = f"Copies to the GPU block it for {percent(inside)} of the training time."
        return Judgement("host_bound", summary, copy_action(run)), inside
    summary = (
        f"The GPU runs kernels for only {percent(busy)} of the training time. It idles inside "
        f"steps for {percent(inside)}, since the host does not keep it supplied."
    )
    found = _largest(costs, _INSIDE_CAUSES, inside)
    return Judgement("host_bound", summary, found.action if found else launch_action(run)), inside


def _well_supplied(run: RunSummary, idle: Idle) -> Judgement:
    """The verdict if no large loss was seen. Without utilisation, one may still be hidden."""
    pace = run.pace
    if pace.world_size > 1 and (found := _may_be_communication(pace)):
        return found
    if (busy := pace.all.gpu_busy_frac) is not None:
        summary = f"The GPU runs kernels for {percent(busy)} of the training time"
        if pace.world_size == 1:
            return Judgement("compute_bound", f"{summary}, and {_loader_costs(pace)}.")
        return Judgement(
            "compute_bound",
            f"{summary}, waits for other ranks included, and {_loader_costs(pace)}.",
            None if pace.all.gpu.phased else "Call `agent.watch(model)` to look for a slow GPU.",
        )
    no_readings = "It takes a longer run, or NVML readings of a GPU that is not shared, to tell."
    if idle.unsure >= _NOTABLE_FRAC and idle.loader + idle.between + idle.unsure >= IDLE_FRAC:
        summary = (
            f"{percent(idle.unsure)} of the GPU's time passes outside the model, in fetches, "
            "transfers or between epochs. That may be work or may be waiting."
        )
        return Judgement("inconclusive", summary, no_readings)
    if pace.all.gpu.host_gets_ahead is False:
        if pace.all.gpu.phased:
            summary = "The GPU finishes its work as fast as the host can queue it."
            return Judgement("host_bound", summary, launch_action(run))
        summary = (
            "The GPU has no work left when a batch ends. The loop may wait for it, as at "
            f"`.item()`, or may be too slow to keep it busy; {_loader_costs(pace)}."
        )
        return Judgement("inconclusive", summary, "`agent.watch(model)` tells them apart.")
    paced = pace.all.gpu.paced_frac
    if paced >= _NOTABLE_FRAC and paced + idle.loader + idle.between + idle.unsure >= IDLE_FRAC:
        summary = (
            f"The GPU catches up with the host in phases that take {percent(paced)} of its time. "
            "It may idle there, or the host may wait for it."
        )
        return Judgement("inconclusive", summary, no_readings)
    return Judgement(
        "compute_bound",
        f"Steps take {percent(1 - pace.starved_frac - idle.between)} of the GPU's time, and "
        f"{_loader_costs(pace)}. Gaps inside steps were not measured.",
    )


def _may_be_communication(pace: Pace) -> Judgement | None:
    """A GPU that waits in a collective looks busy. Under DDP, its backward pass grows long."""
    gpu = pace.all.gpu
    forward_s = gpu.own_s - gpu.optimizer_s
    if gpu.backward_s - LONGEST_BACKWARD * forward_s < IDLE_FRAC * gpu.phased_s or forward_s <= 0:
        return None
    return Judgement(
        "inconclusive",
        f"The backward pass takes {gpu.backward_s / forward_s:.1f} times as long as the forward "
        "pass, where 2 is usual. The ranks may be waiting for the network.",
        "Run one rank alone, or give a `torch.profiler` trace to `trainvitals report`.",
    )


def _loader_costs(pace: Pace) -> str:
    return f"the loader costs {percent(pace.starved_frac)}"
