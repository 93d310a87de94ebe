"""What tensors of any layout hold, with shared memory counted once."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

_PER_CHANNEL = (torch.per_channel_affine, torch.per_channel_affine_float_qparams)
_VALUES_PER_BYTE = {"torch.quint4x2": 2, "torch.quint2x4": 4}


class Size(NamedTuple):
    """Logical values and stored bytes of the whole, and the bytes that this rank holds."""

    values: int = 0
    whole_bytes: int = 0
    local_bytes: int = 0


def total(sizes: Iterable[Size]) -> Size:
    return Size(*map(sum, zip(*sizes, strict=True)))


def is_distributed(tensor: Tensor) -> bool:
    # A DTensor can exist only once its module is loaded, and loading it takes a second.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def size_of(tensors: Iterable[Tensor]) -> Size:
    sizes = []
    views: defaultdict[object, list[Tensor]] = defaultdict(list)
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        size = _special_size(tensor)
        if size is None:
            views[tensor.untyped_storage()._cdata, tensor.dtype].append(tensor)
        else:
            sizes.append(size)
    for group in views.values():
        values = _distinct_values(group)
        stored = values * group[0].element_size()
        sizes.append(Size(values, stored, 0 if group[0].is_meta else stored))
    return total(sizes)


def _distinct_values(views: list[Tensor]) -> int:
    """How much of one storage its views reach. Each bound is exact where the other is not."""
    patterns = set()
    for view in views:
        if view.numel():
            axes = zip(view.shape, view.stride(), strict=True)
            moving = sorted((length, stride) for length, stride in axes if length > 1 and stride)
            patterns.add((int(view.storage_offset()), tuple(moving)))
    summed = spanned = reached = 0
    for start, pattern in sorted(patterns):
        summed += math.prod(length for length, _ in pattern)
        end = start + 1 + sum((length - 1) * stride for length, stride in pattern)
        spanned += max(0, end - max(start, reached))
        reached = max(reached, end)
    return min(summed, spanned)


def _special_size(tensor: Any) -> Size | None:
    """The size of anything other than a plain strided view of a storage."""
    values = tensor.numel()
    if is_distributed(tensor):
        local = size_of([tensor._local_tensor])
        # A quantised shard stores less than its dtype says, and the other shards are like it.
        each = local.whole_bytes / local.values if local.values else tensor.element_size()
        return Size(values, round(values * each), local.local_bytes)
    if (state := getattr(tensor, "quant_state", None)) is not None:  # bitsandbytes, 4-bit
        nested = getattr(state, "state2", None)  # the scales may be quantised in their turn
        parts = [tensor, vars(state), getattr(nested, "__dict__", None)]
        return _stored(math.prod(state.shape), tensor, sum(p.nbytes for p in tensors_in(parts)))
    if isinstance(scales := getattr(tensor, "SCB", None), Tensor):  # bitsandbytes, 8-bit
        return _stored(values, tensor, tensor.nbytes + scales.nbytes)
    if hasattr(tensor, "__tensor_flatten__"):  # torchao, jagged and other wrappers
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return size_of(tensors_in(inner))._replace(values=values)
    if (components := _components(tensor)) is not None:
        return size_of(components)._replace(values=values)
    if tensor.is_quantized:
        per_byte = _VALUES_PER_BYTE.get(str(tensor.dtype), 1)
        stored = math.ceil(values * tensor.element_size() / per_byte)
        return _stored(values, tensor, stored + scale_bytes(tensor))
    if tensor.is_mkldnn or not torch._C._has_storage(tensor):
        return _stored(values, tensor, values * tensor.element_size())
    return None


def scale_bytes(quantised: Tensor) -> int:
    if quantised.qscheme() not in _PER_CHANNEL:
        return 0
    return quantised.q_per_channel_scales().nbytes + quantised.q_per_channel_zero_points().nbytes


def _stored(values: int, tensor: Tensor, stored: int) -> Size:
    return Size(values, stored, 0 if tensor.is_meta else stored)


def _components(tensor: Tensor) -> list[Tensor] | None:
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()]
    return [tensor.detach().values()] if tensor.is_nested else None
