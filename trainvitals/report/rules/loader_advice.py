"""What to change about a loader that does not keep up."""

import math
from dataclasses import dataclass

from trainvitals.pipeline.events import LoaderEvent
from trainvitals.report.aggregate.hardware import Node
from trainvitals.report.aggregate.step_ledger import Block
from trainvitals.report.units import number, percent, plural

_HEADROOM = 1.25  # workers slow each other down
_BUSY_FRAC = 0.85
_MOST_WORKERS = 64


@dataclass(frozen=True)
class LoaderAdvice:
    """What to change about a loader."""

    text: str
    num_workers: int | None = None


def option_prefix(loader: LoaderEvent | None) -> str:
    """Hugging Face's TrainingArguments have a DataLoader's options under longer names."""
    return "dataloader_" if loader and loader.framework == "huggingface" else ""


def advise_on_stalls(loader: LoaderEvent | None) -> LoaderAdvice:
    """For loaders that keep up on average, but stall now and then."""
    name = "prefetch_factor" if loader and loader.workers else "num_workers"
    return LoaderAdvice(
        f"Look for slow files or very large samples, and raise `{option_prefix(loader)}{name}` so "
        "that batches loaded ahead cover a stall."
    )


def advise(block: Block, loader: LoaderEvent | None, node: Node | None) -> LoaderAdvice:
    if block.gpu.starved_s < block.starved_frac * block.gpu.total_s / 2:
        return LoaderAdvice(
            "The host hardly waits, so the GPU waits for work that the loader queued, such as a "
            "prefetcher's copies on another stream. Send less: smaller types, converted on the GPU."
        )
    if loader is None or loader.workers is None:
        return LoaderAdvice("Load batches ahead of the step, as a DataLoader's workers do.")
    workers, option = loader.workers, option_prefix(loader)
    if workers and not loader.persistent_workers and block.epoch_wait_s > block.wait_s / 2:
        return LoaderAdvice(
            f"{percent(block.epoch_wait_s / block.wait_s)} of the wait is for each epoch's first "
            f"batch, while the workers start: try `{option}persistent_workers=True`."
        )
    needed = workers_needed(workers, block.share(block.wait_s), block.starved_frac)
    facts = plural(workers, "loader worker")
    allowed, used = (node.cpus_allowed, node.cpus_used) if node else (None, None)
    if node is None or allowed is None or used is None:
        return LoaderAdvice(f"{facts}: try `{option}num_workers={needed}`, CPUs allowing.", needed)
    allowed /= node.local_ranks
    used /= len(node.processes)
    each = " a rank" if node.local_ranks > 1 else ""
    facts += f", {plural(allowed, 'CPU')} allowed{each} and {number(round(used, 1))} used"
    # With no workers, torch's own threads can fill every CPU, and a first worker still helps.
    if used >= allowed * _BUSY_FRAC and (workers or allowed < 2):
        return LoaderAdvice(
            f"{facts}: more workers would only compete. Ask for {needed + 1} CPUs{each}, "
            "or decode and augment less on the CPU."
        )
    # Leave the training process its CPUs, unless the loader mostly sleeps on storage.
    sleeps = used < max(workers, 1) / 2
    room = math.floor(allowed) - (0 if sleeps else 2 if allowed > 4 else 1)
    advised = min(needed, max(room, 1))
    if advised > workers:
        text = f"{facts}: try `{option}num_workers={advised}`."
        if advised * _HEADROOM < needed - 1:
            text += f" To keep up fully it needs about {needed}, and CPUs for them."
        return LoaderAdvice(text, advised)
    if not sleeps:
        return LoaderAdvice(
            f"{facts}: there is no CPU for another worker. Ask for {needed + 1} CPUs{each}, "
            "or decode and augment less on the CPU."
        )
    advised = min(needed, workers * 2)
    return LoaderAdvice(
        f"{facts}: the workers mostly wait, probably for storage. Move the data to a faster "
        f"disk, or try `{option}num_workers={advised}`.",
        advised,
    )


def workers_needed(workers: int, wait_frac: float, starved_frac: float) -> int:
    """A starved loop runs at the loader's pace, which gives the cost of loading one batch."""
    loading = workers or wait_frac
    fed = max(1 - starved_frac, 1e-3)  # on a GPU, some of the host's wait is hidden already
    return max(min(math.ceil(loading / fed * _HEADROOM), _MOST_WORKERS), workers + 1)
