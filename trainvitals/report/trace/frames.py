"""Tells the user's code from libraries' in the frames that `with_stack=True` records."""

import functools
import re
import sys

from trainvitals.report.results import Where

_FRAME = re.compile(r"(.+\.py)\(([0-9]{1,9})\): (.+)")
# Newer traces cut `site-packages/` off a path, so a library is known only by its name.
_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "torchvision", "torchaudio", "torchdata", "torchmetrics", "triton", "trainvitals"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "ignite"),
    *("transformers", "accelerate", "datasets", "peft", "trl", "deepspeed", "timm"),
    *("numpy", "scipy", "pandas", "PIL", "tqdm", "rich", "wandb", "hydra", "typing_extensions"),
}


@functools.lru_cache(maxsize=1 << 14)
def user_frame(text: str) -> Where | None:
    """The place that `train.py(12): main` names, unless it is in a library."""
    if not (match := _FRAME.fullmatch(text)):
        return None
    path = match[1].replace("\\", "/")
    installed = re.search(r"(site|dist)-packages/|/lib/python[0-9]|/torch/", path)
    if installed or path.partition("/")[0].removesuffix(".py") in _LIBRARIES:
        return None
    return Where(file=match[1], line=int(match[2]), function=match[3])


def user_frame_in_stack(stack: str) -> Where | None:
    """The innermost of the user's frames in an older trace's `Call stack`."""
    return next(filter(None, map(user_frame, stack.split(";"))), None)
