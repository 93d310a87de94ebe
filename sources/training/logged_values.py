"""The user's values as a `metrics` event: as they were at the call, and with no device sync."""

import numbers
import operator
from collections.abc import Callable, Mapping
from functools import partial
from time import time
from typing import Any

from trainvitals.pipeline.encoding import LONGEST_NAME, encodable
from trainvitals.pipeline.events import MetricsEvent, Scalar
from trainvitals.pipeline.faults import Faults, describe, shortened
from trainvitals.pipeline.plugins import Run
from trainvitals.sources.training.gpu_queue import GpuQueue, PendingCopy

_PLAIN = frozenset({float, int, bool})
_MOST_NAMES_REMEMBERED = 20_000
_LONGEST_TEXT = 100_000  # Python's csv module refuses much longer cells


def _scalar(value: Any) -> Scalar | PendingCopy:
    if hasattr(value, "placements"):  # reading a DTensor that is not replicated is a collective
        if not all(placement.is_replicate() for placement in value.placements):
            raise ValueError("it is a DTensor that is not replicated; reduce it first")
        value = value.to_local()
    if hasattr(value, "detach") and hasattr(value, "numel"):
        if value.numel() != 1:
            raise ValueError(f"it has {value.numel()} elements, not one")
        if value.device.type not in ("cpu", "meta"):
            return PendingCopy(value)
        value = value.detach().item()
    elif hasattr(value, "item") and hasattr(value, "size"):
        if value.size != 1:
            raise ValueError(f"it has {value.size} elements, not one")
        value = value.item()
    if isinstance(value, str):
        if len(value) > _LONGEST_TEXT:
            raise ValueError(f"it is longer than {_LONGEST_TEXT:,} characters")
        return _clean(value)
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Number) and not isinstance(value, complex):
        return float(value)  # type: ignore[arg-type]
    raise ValueError(f"a {type(value).__name__} is not a number, a one-element tensor or text")


def _scalar_or_text(value: Any) -> Scalar | PendingCopy:
    """Takes whatever Lightning's CSVLogger takes, which writes anything but a tensor as text."""
    try:
        return _scalar(value)
    except ValueError:
        if hasattr(value, "detach"):
            raise
    return _clean(shortened("" if value is None else str(value), _LONGEST_TEXT))


def _clean(text: str) -> str:
    return encodable(text).replace("\0", "\\0")


class MetricsLog:
    """The publisher of logged rows, in order, once their tensors have reached the host."""

    def __init__(
        self,
        run: Run,
        faults: Faults,
        publish: Callable[[MetricsEvent, bool], None],
        *,
        any_value: bool = False,
    ) -> None:
        """With `any_value`, what is neither a number nor a tensor is logged as its text."""
        self._any_value = any_value
        self.queue = GpuQueue(run)
        self._rank, self._attempt = run.rank, run.attempt
        self._faults = faults
        self._publish = publish
        self._good_names: set[str] = set()

    def log(self, values: Mapping[str, Any], step: Any, block: bool = True) -> None:
        """`step` may be a tensor too. A value that cannot be logged is warned of and left out."""
        row = {**values}
        if (
            _PLAIN.issuperset(map(type, row.values()))
            and self._good_names.issuperset(row)
            and (type(step) is int or step is None)
            and not self.queue.waiting
        ):
            event = MetricsEvent(
                time=time(), rank=self._rank, attempt=self._attempt, step=step, values=row
            )
            self._publish(event, block)
            return
        # The step travels with the values, under a key that no name can equal.
        snapshot: dict[str | None, Any] = {}
        for key, value in row.items():
            if (value is not None or self._any_value) and (name := self._name(key)):
                self._read(snapshot, name, value, _scalar_or_text if self._any_value else _scalar)
        if step is not None:
            self._read(snapshot, None, step, _scalar)
        finish = partial(self._finish, time(), snapshot, block)
        markers = [value.marker for value in snapshot.values() if isinstance(value, PendingCopy)]
        if markers or self.queue.waiting:
            self.queue.add(_AllOf(markers) if markers else None, finish)
        else:
            finish(True)

    def _name(self, key: Any) -> str:
        name = _clean(key if isinstance(key, str) else str(key))
        if not name or len(name) > LONGEST_NAME:
            self._faults.record("log", f"a name must have 1 to {LONGEST_NAME:,} characters")
            return ""
        if type(key) is str and name == key and len(self._good_names) < _MOST_NAMES_REMEMBERED:
            self._good_names.add(name)
        return name

    def _read(
        self, into: dict[str | None, Any], name: str | None, value: Any, read: Callable[[Any], Any]
    ) -> None:
        try:
            into[name] = value if type(value) in _PLAIN else read(value)
        except Exception as error:
            into.pop(name, None)
            reason = str(error) if type(error) is ValueError else describe(error)
            label = "the step" if name is None else f'"{name[:100]}"'
            self._faults.record("log", f"cannot log {label}: {reason}", key=label)

    def _finish(self, at: float, snapshot: dict[Any, Any], block: bool, passed: bool) -> None:
        def arrived(value: PendingCopy) -> Any:
            if not passed:
                raise ValueError("its device never delivered it")
            return _scalar(value.copy)

        for name, value in list(snapshot.items()):
            if isinstance(value, PendingCopy):
                self._read(snapshot, name, value, arrived)
        step = snapshot.pop(None, None)
        if step is not None:
            try:
                step = int(step) if isinstance(step, float) else operator.index(step)
            except (TypeError, ValueError, OverflowError):
                self._faults.record("log", f"the step {step!r} is not a whole number", key="step")
                step = None
        event = MetricsEvent(
            time=at, rank=self._rank, attempt=self._attempt, step=step, values=snapshot
        )
        self._publish(event, block)


class _AllOf:
    """A marker that is passed once all of several are."""

    def __init__(self, markers: list[Any]) -> None:
        self._markers = markers

    def query(self) -> bool:
        return all(marker.query() for marker in self._markers)
