"""A batch's real tokens and padding, from its attention mask or the user's count, with no sync."""

import operator
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace

from trainvitals.pipeline.events import StepEvent
from trainvitals.sources.training.gpu_queue import GpuQueue, PendingCopy, capturing_graph

_MOST_UNPUBLISHED = 1024  # a batch that is dropped never claims its counts


def tokens_in(data: Any) -> tuple[Any, int | None]:
    """The real tokens of a tokenizer's batch, perhaps as a tensor, and its positions if padded."""
    if type(data) in (tuple, list) and data:  # inputs and targets
        data = data[0]
    if type(data) is not dict and not isinstance(data, Mapping):
        return None, None
    shape = getattr(data.get("input_ids"), "shape", None)
    mask = data.get("attention_mask")
    if shape is None or not hasattr(data["input_ids"], "numel"):  # audio has masks too
        return None, None
    if mask is None:
        return shape.numel(), None
    if getattr(mask, "shape", None) != shape:
        return None, None
    return mask.count_nonzero(), shape.numel()


class TokenCounts:
    """The counter of tokens. It holds a batch's event back while its counts are on a device."""

    def __init__(self, publish: Callable[[StepEvent], None]) -> None:
        self.queue = GpuQueue()
        self._publish = publish
        self._pending: dict[Hashable, tuple[Any, Any, int | None]] = {}

    def count(
        self, data: Any, tokens: Any, padding: Any, batch: tuple[str, int, int | None]
    ) -> tuple[int | None, int | None]:
        """Tokens and padding, if known now. `batch` is the event's stage, step and index."""
        positions = None
        if tokens is None:
            tokens, positions = tokens_in(data)
            if tokens is None:
                return None, None
        if positions is not None and padding is None and getattr(tokens, "is_cpu", False):
            real = tokens.item()
            return real, positions - real
        if not (_on_device(tokens) or _on_device(padding)):
            return _settled(tokens, padding, positions)
        if not capturing_graph():
            if len(self._pending) >= _MOST_UNPUBLISHED:
                del self._pending[next(iter(self._pending))]
            self._pending[batch] = _fetched(tokens), _fetched(padding), positions
        return None, None

    def publish(self, event: StepEvent) -> None:
        """Publishes events in order, each once its counts have reached the host."""
        if not self._pending and not self.queue.waiting:
            self._publish(event)
            return
        counts = self._pending.pop((event.stage, event.step, event.batch), None)
        copies = [count for count in counts or () if isinstance(count, PendingCopy)]
        self.queue.add(copies[-1].marker if copies else None, partial(self._finish, event, counts))

    def _finish(self, event: StepEvent, counts: Any, arrived: bool) -> None:
        try:
            if counts is not None and arrived:
                on_host = (c.copy if isinstance(c, PendingCopy) else c for c in counts)
                tokens, padding = _settled(*on_host)
                event = replace(event, tokens=tokens, padding=padding)
        finally:
            self._publish(event)


def _on_device(count: Any) -> bool:
    return getattr(getattr(count, "device", None), "type", "cpu") != "cpu"


def _fetched(count: Any) -> Any:
    return PendingCopy(count) if _on_device(count) else count


def _settled(tokens: Any, padding: Any, positions: int | None) -> tuple[int, int | None]:
    real = _whole(tokens)
    if padding is not None:
        return real, _whole(padding)
    return real, None if positions is None else positions - real


def _whole(count: Any) -> int:
    """The sum of a mask of floats is a float."""
    value = count.item() if hasattr(count, "item") else count
    return int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
