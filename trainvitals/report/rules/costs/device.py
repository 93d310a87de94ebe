"""Why a GPU idles inside steps: blocking copies, syncs, or kernels too small to keep it busy."""

from collections.abc import Iterator, Sequence

from trainvitals.report.rules.costs.places import sampled, sampled_place, seconds_of
from trainvitals.report.rules.costs.registry import HOST_CAUSES, Saving, claimed_s, cost
from trainvitals.report.rules.loader_advice import option_prefix
from trainvitals.report.rules.summary import RunSummary

SYNC_ACTION = (
    "The GPU runs dry after the host has waited for it. Call `.item()`, `.cpu()` or `print` on its "
    "tensors less often, do not branch on them, and copy with `non_blocking=True`."
)
LAUNCH_ACTION = (
    "Give each kernel more to do with a larger batch, or launch fewer with `torch.compile` or "
    "CUDA graphs."
)
PINNED_COPY_ACTION = (
    "The memory is pinned already. Copy with `non_blocking=True`, and send less: smaller types, "
    "converted on the GPU."
)


def pin_action(option_prefix: str = "") -> str:
    return f"Set `{option_prefix}pin_memory=True`, and copy with `non_blocking=True`."


def copy_action(run: RunSummary) -> str:
    loader = run.history.main[0].loader
    return PINNED_COPY_ACTION if loader and loader.pin_memory else pin_action(option_prefix(loader))


def launch_action(run: RunSummary) -> str:
    action = f"{LAUNCH_ACTION} Remove any `.item()` or `.cpu()` inside the step."
    loader = run.history.main[0].loader
    if loader and loader.pin_memory is False and not run.pace.all.gpu.transfer_s:
        action += f" Copies were not timed apart, and may be the cause. {copy_action(run)}"
    return action


def _unexplained_s(run: RunSummary, earlier: Sequence[Saving]) -> float:
    """The idle time inside steps that no earlier cause has claimed."""
    if not run.pace.enough or (idle := run.pace.all.idle) is None:
        return 0.0
    host_s = max(claimed_s(earlier, *HOST_CAUSES) - idle.between * run.pace.seconds, 0.0)
    inside_s = (idle.copy + (idle.inside or 0.0)) * run.pace.seconds
    return inside_s - host_s - claimed_s(earlier, "copy", "sync")


def _sampled_s(run: RunSummary, cause: str) -> float:
    return seconds_of(sampled(run, cause)) / len(run.pace.by_rank)


def _lead_s(run: RunSummary) -> float:
    """The work that the host gets ahead by, and then waits for."""
    gpu = run.pace.all.gpu
    return gpu.lead_s / gpu.total_s * run.pace.seconds if gpu.host_gets_ahead else 0.0


def _waits_in_copies(run: RunSummary) -> bool:
    """A blocking copy also waits for all earlier work, as `.item()` does."""
    return _sampled_s(run, "copy") > 2 * _sampled_s(run, "sync")


@cost
def copy(run: RunSummary, earlier: Sequence[Saving]) -> Iterator[Saving]:
    if (left_s := _unexplained_s(run, earlier)) > 0 and (idle := run.pace.all.idle):
        timed = run.pace.all.gpu.transfer_s > 0
        copying_s = idle.copy * run.pace.seconds if timed else _sampled_s(run, "copy")
        if timed and _waits_in_copies(run):
            copying_s += _lead_s(run)
        yield Saving(min(copying_s, left_s), copy_action(run), sampled_place(run, "copy"))


@cost
def sync(run: RunSummary, earlier: Sequence[Saving]) -> Iterator[Saving]:
    """Work that the host waits for could have run while it queued more, so that is the gain."""
    if (left_s := _unexplained_s(run, earlier)) > 0:
        lead_s = 0.0 if _waits_in_copies(run) else _lead_s(run)
        yield Saving(
            min(max(lead_s, _sampled_s(run, "sync")), left_s),
            SYNC_ACTION,
            sampled_place(run, "sync"),
        )


@cost
def launch(run: RunSummary, earlier: Sequence[Saving]) -> Iterator[Saving]:
    if (left_s := _unexplained_s(run, earlier)) > 0:
        yield Saving(left_s, launch_action(run))
