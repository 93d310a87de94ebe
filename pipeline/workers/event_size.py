"""Estimates the memory that a queued event holds, so that queues can be bounded in bytes."""

import sys
from typing import Any

import msgspec

from trainvitals.pipeline.events import Event, MetricsEvent

SMALL_EVENT_BYTES = 2048  # up to this size, a queue's count of events is bound enough
_BYTES_PER_VALUE = 120  # a name's and a number's objects, and their place in the dict
_OBJECTS_PER_PACKED_BYTE = 4  # a float in a list takes 32 bytes, and 9 once packed


def _stand_in(value: Any) -> bytes:
    return bytes(int(getattr(value, "nbytes", 0) or sys.getsizeof(value)) // 4)


_pack = msgspec.msgpack.Encoder(enc_hook=_stand_in).encode


def size_of(event: Event) -> int:
    """Packing is the quickest way to visit every text in an event."""
    try:
        packed = len(_pack(event))
    except Exception:  # a lone surrogate, or an integer beyond 64 bits
        packed = _roughly(msgspec.structs.astuple(event), depth=3)
    if type(event) is MetricsEvent and type(event.values) is dict:
        return packed + _BYTES_PER_VALUE * len(event.values)
    return packed * _OBJECTS_PER_PACKED_BYTE


def _roughly(value: Any, depth: int) -> int:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if depth and isinstance(value, list | tuple):
        return sum(_roughly(item, depth - 1) for item in value)
    return sys.getsizeof(value)
