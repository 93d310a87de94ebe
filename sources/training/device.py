"""Finds the device that a script trains on, without starting it or touching any other."""

import sys
from collections.abc import Mapping
from typing import Any

from trainvitals.sources.gpu.cuda_state import started_cuda

_MOST_PARTS = 8


def training_device(model: Any, batch: Any = None) -> Any:
    """The model's device, or else the batch's accelerator, or else the one that holds tensors."""
    if (torch := sys.modules.get("torch")) is None:
        return None
    if hasattr(model, "parameters") and (first := next(iter(model.parameters()), None)) is not None:
        return getattr(first, "device", None)
    parts = list(batch.values()) if type(batch) is dict else batch
    for part in parts[:_MOST_PARTS] if isinstance(parts, list | tuple) else [parts]:
        if isinstance(part, torch.Tensor) and part.device.type not in ("cpu", "meta"):
            return part.device
    if (cuda := started_cuda()) is not None:
        index = _fullest_gpu(cuda)
        return None if index is None else torch.device("cuda", index)
    if torch.xpu.is_initialized():
        return torch.device("xpu")
    if torch.backends.mps.is_available() and torch.mps.current_allocated_memory():
        return torch.device("mps")
    return None


def cuda_index(device: Any) -> int:
    """Plain `cuda` means the current device."""
    if device.index is not None:
        return int(device.index)
    cuda = started_cuda()
    return 0 if cuda is None else int(cuda.current_device())


def _fullest_gpu(cuda: Any) -> int | None:
    """The current device is no guide: it stays 0 in a script that only says `.to("cuda:1")`."""
    count = cuda.device_count()
    try:
        held = [_allocated_bytes(cuda.memory_stats_as_nested_dict(i)) for i in range(max(count, 1))]
    except (AttributeError, RuntimeError):  # another allocator, which keeps no statistics
        current = int(cuda.current_device())
        return current if current or count < 2 else None
    return held.index(max(held)) if any(held) else None


def _allocated_bytes(stats: Mapping[str, Any]) -> int:
    return int(stats.get("allocated_bytes", {}).get("all", {}).get("current", 0))
