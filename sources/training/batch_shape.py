"""How large a batch is, read from its shapes alone."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

_DEEPEST = 4
_WIDEST = 16


def batch_size(batch: Any) -> tuple[int | None, int | None]:
    """Its samples, and the elements of its first tensor or array. None where it cannot be told."""
    try:
        first = batch[0] if type(batch) in (list, tuple) and batch else batch
        shape = getattr(first, "shape", None) or _first_shape(batch, _DEEPEST)
        if graphs := getattr(batch, "num_graphs", None):  # PyTorch Geometric joins its samples
            return int(graphs), None
        if isinstance(first, list | tuple) and _is_list_per_field(batch):
            return len(first), None
        if shape:
            return int(shape[0]), int(math.prod(shape))
        return _count_texts(batch), None
    except Exception:  # a batch may be anything, such as a nested tensor that has no shape
        return None, None


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple):
        return value[:_WIDEST]
    if isinstance(value, Mapping):
        return itertools.islice(value.values(), _WIDEST)
    if dataclasses.is_dataclass(value):
        return (getattr(value, field.name) for field in dataclasses.fields(value))
    return ()


def _first_shape(value: Any, depth: int) -> Any:
    if shape := getattr(value, "shape", None):
        return shape
    for child in _children(value) if depth else ():
        if shape := _first_shape(child, depth - 1):
            return shape
    return None


def _is_list_per_field(batch: Any) -> bool:
    """As in detection: a list of images of any sizes, and a list of dicts that describe them."""
    if not isinstance(batch, list | tuple) or len(batch) < 2:
        return False
    targets = batch[1]
    is_list = isinstance(targets, list | tuple) and len(targets) == len(batch[0]) > 0
    return is_list and isinstance(targets[0], Mapping)


def _count_texts(batch: Any) -> int | None:
    for value in (batch, *_children(batch)):
        if isinstance(value, list | tuple) and value and isinstance(value[0], str | bytes):
            return len(value)
    return None
