"""A trace's costs and its verdict, by the same thresholds as a recorded run's."""

from trainvitals.report.results import Cost
from trainvitals.report.rules.costs.device import (
    LAUNCH_ACTION,
    PINNED_COPY_ACTION,
    SYNC_ACTION,
    pin_action,
)
from trainvitals.report.rules.costs.registry import LARGEST_FRAC, Saving, ranked
from trainvitals.report.rules.findings.waiting import STARVED_FRAC
from trainvitals.report.rules.loader_advice import workers_needed
from trainvitals.report.rules.verdict import IDLE_FRAC, Judgement
from trainvitals.report.trace.breakdown import Breakdown
from trainvitals.report.trace.timeline import Timeline
from trainvitals.report.units import percent

_NOTABLE_FRAC = 0.05
_HOST_CAUSES = ("copy", "sync", "launch", "user_code", "pause", "recompile")
_ACTIONS = {
    "sync": SYNC_ACTION,
    "launch": LAUNCH_ACTION,
    "recompile": "Profile later steps, or see why it compiles again with `TORCH_LOGS=recompiles`.",
    "callback": "Run this hook less often, or move its work off the training thread.",
    "user_code": "The host spends long stretches outside torch's operators. Shorten them, or move "
    "them off the training thread.",
    "pause": "The host launches nothing for long stretches, as at start-up, while memory is "
    "allocated or while an operator runs on the CPU. Look at the longest gaps in a trace viewer.",
    "communication": "Collectives run with no compute beside them, because the network is slow or "
    "another rank is late. Compare the ranks' traces: a late rank has the least of this. If all "
    "have as much, accumulate gradients or use a larger batch.",
}


def costs_of(timeline: Timeline, parts: Breakdown) -> list[Cost]:
    if _gpu_was_not_recorded(timeline, parts):
        return []
    savings = [
        Saving(
            loss.seconds,
            _action(cause, timeline, parts),
            None if cause == "communication" else parts.where(loss),
            detail,
            cause=cause,
        )
        for (cause, detail), loss in parts.losses.items()
    ]
    return ranked((saving, parts.total_s) for saving in savings)


def judge(timeline: Timeline, parts: Breakdown, costs: list[Cost]) -> Judgement:
    if _gpu_was_not_recorded(timeline, parts):
        return Judgement(
            "inconclusive",
            "The trace is from a machine with an accelerator, but its steps hold no kernels. The "
            "host runs ahead of such a device, so its own times do not show what it waits for.",
            "Add `ProfilerActivity.CUDA` to `activities`, and check that the model is on the GPU.",
        )
    busy = parts.busy_frac
    starved, hooks = parts.lost_frac("loader"), parts.lost_frac("callback")
    host, talking = parts.lost_frac(*_HOST_CAUSES), parts.lost_frac("communication")
    lost = starved + hooks + host if busy is None else 1 - busy

    def advice(*causes: str) -> str | None:
        return next((cost.action for cost in costs if cost.cause in causes), None)

    if starved >= STARVED_FRAC and (lost < IDLE_FRAC or starved >= max(hooks, host)):
        summary = (
            f"{'Training' if busy is None else 'The GPU'} waits for data {percent(starved)} of the "
            f"time. It would run about {speedup_if_fed(parts):.1f}x as fast if the loader kept up."
        )
        return Judgement("input_bound", summary, advice("loader"), _workers(timeline, parts))
    working = (
        f"The model's own work takes {percent(1 - lost - talking)} of the time"
        if busy is None
        else f"The GPU runs kernels for {'only ' * (lost >= IDLE_FRAC)}{percent(busy)} of the time"
    )
    if talking >= IDLE_FRAC and (lost < IDLE_FRAC or talking > lost):
        summary = (
            f"{working}. For {percent(talking)} of the time only collectives run, and one rank's "
            "trace cannot tell a slow network from a wait for another rank."
        )
        return Judgement("inconclusive", summary, advice("communication"))
    if lost < IDLE_FRAC:
        summary = working + f", and the loader costs {percent(starved)}" * bool(timeline.fetches)
        alone = f" For {percent(talking)} of the time only collectives run."
        return Judgement("compute_bound", f"{summary}.{alone * (talking >= _NOTABLE_FRAC)}")
    if hooks > host:
        summary = f"{working}. Callbacks hold it up for {percent(hooks)}."
        return Judgement("overhead_bound", summary, advice("callback"))
    silent = parts.lost_frac("user_code", "pause")
    if not timeline.fetches and silent > lost / 2:
        summary = (
            f"{working}. For {percent(silent)} the host is busy elsewhere. The trace shows no "
            "DataLoader, so that may be loading data, start-up or other code."
        )
        more = "Record steps after warm-up, with `ProfilerActivity.CPU` and `with_stack=True`."
        return Judgement("inconclusive", summary, more)
    if busy is None:
        summary = f"{working}, and {percent(host)} goes to work outside the model."
        return Judgement("overhead_bound", summary, advice(*_HOST_CAUSES))
    if starved + hooks + host < lost / 2:
        summary = f"{working}, though its work was queued in time."
        return Judgement("inconclusive", summary, "Check whether another process uses this GPU.")
    summary = f"{working}. It idles for {percent(host)} since the host does not keep it supplied."
    return Judgement("host_bound", summary, advice(*_HOST_CAUSES))


def speedup_if_fed(parts: Breakdown) -> float:
    return 1 / (1 - min(parts.lost_frac("loader"), LARGEST_FRAC))


def _gpu_was_not_recorded(timeline: Timeline, parts: Breakdown) -> bool:
    return timeline.machine_has_gpu and parts.busy_frac is None


def _workers(timeline: Timeline, parts: Breakdown) -> int | None:
    """A trace says whether a loader has workers, but not how many."""
    if timeline.loader_has_workers is not False:
        return None
    return workers_needed(0, parts.fetching_s / parts.total_s, parts.lost_frac("loader"))


def _action(cause: str, timeline: Timeline, parts: Breakdown) -> str:
    if cause == "copy":
        unpinned = parts.pageable_copy_s > 0 and any(
            work.pageable and work.kind == "to_device" for work in timeline.work
        )
        return pin_action() if unpinned else PINNED_COPY_ACTION
    if cause != "loader":
        return _ACTIONS[cause]
    if workers := _workers(timeline, parts):
        return f"The loader has no workers: try `num_workers={workers}`, CPUs allowing."
    return "Raise `num_workers` if there are CPUs for it, or decode and augment less on the CPU."
