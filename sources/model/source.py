"""A model's size, read from tensor metadata. Torch is imported on first use."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from trainvitals.pipeline.events import ModelEvent
from trainvitals.pipeline.faults import Faults, describe
from trainvitals.pipeline.plugins import HookSource, Run

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer


def model_size(
    model: "Module", optimizer: "Optimizer | Sequence[Optimizer] | None" = None
) -> ModelEvent:
    """Counts a model's parameters and bytes, and the state of one optimizer or several.

    Nothing is written, gathered or synchronised, so one rank can call it alone. A figure that
    cannot be had on those terms is None.
    """
    from trainvitals.sources.model.survey import Survey

    return Survey(model, optimizer).event


def get_model_size_mb(model: "Module") -> float:
    """The bytes that `torch.save(model.state_dict(), stream)` would write, over 1e6.

    Where `checkpoint_bytes` is absent, as for a sharded model, this is an estimate: the whole
    model's parameter and buffer bytes.
    """
    from trainvitals.sources.model.survey import Survey

    survey = Survey(model, None)
    size = survey.event
    if size.checkpoint_bytes is not None:
        return size.checkpoint_bytes / 1e6
    if size.parameter_bytes is None or size.buffer_bytes is None:
        part, error = survey.failures[0]
        raise ValueError(f"cannot measure the model's {part}: {describe(error)}") from error
    return (size.parameter_bytes + size.buffer_bytes) / 1e6


class ModelSource(HookSource):
    """Publishes the model's size as training starts, and again after the first optimizer step."""

    def __init__(self) -> None:
        self._faults = Faults()
        self._measured: weakref.WeakSet[Module] = weakref.WeakSet()

    def open(self, run: Run) -> None:
        self._faults = run._shared.faults

    def measure(self, model: "Module", optimizers: Any) -> ModelEvent:
        """Measuring a model again means that it has stepped, even if its gradients are gone."""
        from trainvitals.sources.model.survey import Survey

        survey = Survey(model, optimizers, stepped=model in self._measured)
        self._measured.add(model)
        for part, error in survey.failures:
            self._faults.notice(
                "source model", f"no size for the {part}: {describe(error)}", key=part
            )
        return survey.event
