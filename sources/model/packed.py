"""The weights of `torch.ao` quantised layers, which are not among a module's parameters."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module

from trainvitals.sources.model.tensors import Size, scale_bytes, size_of, tensors_in, total


def packed_size(modules: Iterable[Module]) -> Size:
    """A packed weight has no metadata, so each is unpacked in turn and dropped."""
    objects = {
        id(value): value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, torch.ScriptObject)
    }
    return total(size for packed in objects.values() for size in _sizes(packed))


def _sizes(packed: Any) -> Iterator[Size]:
    if not packed._type().qualified_name().startswith("__torch__.torch.classes."):
        return
    name = packed._type().name()
    if name == "CellParamsBase":  # a recurrent cell, whose linear layers hold its biases too
        for layer in packed.__getstate__()[0][-1]:
            yield from _sizes(layer)
    elif name == "EmbeddingPackedParamsBase":
        weight = packed.unpack()
        stored = weight.numel() * packed.bit_rate() // 8 + scale_bytes(weight)
        yield Size(weight.numel(), stored, stored)
    elif name.endswith("PackedParamsBase") and packed._has_method("unpack"):
        weight, bias = packed.unpack()
        if weight.is_quantized:
            yield size_of([weight])
        else:  # stored as float16, and widened by unpacking
            yield Size(weight.numel(), 2 * weight.numel(), 2 * weight.numel())
        yield size_of(tensors_in(bias))
