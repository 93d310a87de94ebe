"""Stops a model's own `state_dict` code before it does anything that training would notice."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode

from trainvitals.sources.model.tensors import tensors_in

_MOST_COPIED_BYTES = 8_000_000
_SYNCHRONISING = {"_local_scalar_dense", "item", "equal", "is_nonzero", "nonzero", "masked_select"}
_FREE = {"_indices", "_values", "q_per_channel_scales", "q_per_channel_zero_points"}
_HOST = {"cpu", "meta"}


class Refused(RuntimeError):
    """The size cannot be had without disturbing training."""


def _storage(tensor: Tensor) -> int | None:
    if is_lazy(tensor) or not torch._C._has_storage(tensor):
        return None
    return int(tensor.untyped_storage()._cdata)


class MetadataOnly(TorchDispatchMode):
    """A mode that refuses collectives, syncs, random draws, writes to the model and large copies.

    A dispatch mode applies to the current thread alone.
    """

    def __init__(self, model_tensors: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages = {_storage(tensor) for tensor in model_tensors} - {None}
        self._copied = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if reason := self._objection(func, args, kwargs):
            raise Refused(f"state_dict() would {reason} ({func})")
        result = func(*args, **kwargs)
        if func.namespace == "quantized" and func.__name__.startswith("linear_unpack"):
            # Only the shape matters. Pages that are never touched take no memory.
            return (torch.empty_like(result[0]), *result[1:])
        return result

    def _objection(self, func: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
        name = func.__name__.partition(".")[0]
        if "c10d" in func.namespace:
            return "run a collective"
        if torch.Tag.nondeterministic_seeded in func.tags:
            return "draw random numbers"
        inputs = list(tensors_in([args, kwargs]))
        on_device = [tensor.device.type not in _HOST for tensor in inputs]
        target = kwargs.get("device") or next((a for a in args if type(a) is torch.device), None)
        crosses = target is not None and any(tensor.device != target for tensor in inputs)
        if crosses or (any(on_device) and (name in _SYNCHRONISING or not all(on_device))):
            return "wait for the device"
        if func.is_view or name in _FREE:
            return None
        for position, argument in enumerate(func._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                value = args[position] if position < len(args) else kwargs.get(argument.name)
                if any(_storage(tensor) in self._storages for tensor in tensors_in(value)):
                    return "change the model"
        if any("Tensor" in str(result.type) for result in func._schema.returns):
            self._copied += sum(tensor.numel() * tensor.element_size() for tensor in inputs)
        return "copy the weights" if self._copied > _MOST_COPIED_BYTES else None
