"""Decides when a model is measured: at the start, and once gradients and optimizer state exist."""

from collections.abc import Callable, Sequence
from typing import Any

from trainvitals.pipeline.events import Event
from trainvitals.pipeline.faults import Faults
from trainvitals.sources.model.source import ModelSource

_STEPS_TO_AWAIT_STATE = 50  # mixed precision skips the first steps, while it finds its scale


class ModelWatch:
    def __init__(
        self,
        source: ModelSource | None,
        model: Any,
        optimizers: Sequence[Any],
        publish: Callable[[Event], None],
        faults: Faults,
    ) -> None:
        self.done = source is None
        self._source = source
        self._model = model
        self._optimizers = optimizers
        self._publish = publish
        self._faults = faults
        self._steps = 0
        self._with_state = -1
        self._measure()

    def after_optimizer_step(self) -> None:
        self._steps += 1
        with_state = sum(bool(getattr(optimizer, "state", None)) for optimizer in self._optimizers)
        if with_state > self._with_state:
            self._with_state = with_state
            self._measure()
        if with_state == len(self._optimizers) or self._steps >= _STEPS_TO_AWAIT_STATE:
            self.done, self._model, self._optimizers = True, None, ()

    def _measure(self) -> None:
        if self._source is not None:
            try:
                self._publish(self._source.measure(self._model, self._optimizers))
            except Exception as error:
                self._faults.survived("source model", error)
