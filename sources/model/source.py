"""A model's size, read from tensor metadata. Torch is imported on first use."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter, time
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from trainvitals.pipeline.events import ModelEvent, Phase, StepEvent
from trainvitals.pipeline.faults import describe
from trainvitals.pipeline.plugins import Probe, Run
from trainvitals.sources.model.flops.meter import FlopsMeter

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer

_BATCHES_TO_AWAIT_STATE = 50
_REST = 5000  # times as long as a look at the model took, before the next one within an epoch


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


class ModelSource(Probe):
    """A probe of the model's size: as it starts, after its first step, and whenever it changes.

    It also finds what MFU needs. `flops_per_token` or `flops_per_sample`, for the forward and
    backward passes together, replaces its count. `peak_flops` is one device's FLOPs a second.
    """

    uses_event_loop = False

    def __init__(
        self,
        flops_per_token: float | None = None,
        flops_per_sample: float | None = None,
        peak_flops: float | None = None,
    ) -> None:
        self._flops = FlopsMeter(
            flops_per_token=flops_per_token,
            flops_per_sample=flops_per_sample,
            peak_flops=peak_flops,
        )
        self._published_flops: dict[str, Any] = {}
        self._latest: ModelEvent | None = None
        self._run = Run(dir=Path())
        self._watched: weakref.WeakKeyDictionary[Module, _Watched] = weakref.WeakKeyDictionary()
        self._due: list[weakref.ref[Module]] = []
        self._look_at = 0.0
        self._batches = 0

    def open(self, run: Run) -> None:
        self._run = run

    def watch(self, model: "Module", optimizers: Sequence[Any]) -> ModelEvent | None:
        known = model in self._watched
        event = None if known else self.measure(model, optimizers)
        watched = self._watched.setdefault(model, _Watched(self._batches))
        watched.optimizers = list(map(weakref.ref, optimizers))
        self._look_at = 0.0
        return event

    def wants(self, batch: StepEvent) -> bool:
        if batch.stage != "train":
            return False
        self._batches += 1
        if not self._due and (batch.batch == 0 or perf_counter() >= self._look_at):
            self._due = self._watched.keyrefs()
        return (bool(self._watched) and self._flops.wants()) or bool(self._due)

    def read(self, batch: StepEvent, phase: Phase) -> ModelEvent | None:
        if phase == "start" and (model := next(iter(self._watched), None)) is not None:
            self._flops.begin(model, self._run)
        elif phase == "end":
            self._flops.end(batch)
        event = self._look(phase)
        if event is None and self._latest and self._flops.figures != self._published_flops:
            return self._with_flops(replace(self._latest, time=time(), step=None))
        return event

    def abandon(self, batch: StepEvent) -> None:
        self._flops.cancel()

    def _look(self, phase: Phase) -> ModelEvent | None:
        """Looks at one model that is due, once it has taken a step."""
        model = self._due[0]() if self._due and phase in ("optimizer", "end") else None
        if model is None:
            self._due = [reference for reference in self._due if reference() is not None]
            return None
        began, watched = perf_counter(), self._watched[model]
        optimizers = [o for reference in watched.optimizers if (o := reference()) is not None]
        states = [len(getattr(optimizer, "state", ())) for optimizer in optimizers]
        young = self._batches - watched.first_batch < _BATCHES_TO_AWAIT_STATE
        if phase == "end" and young and not any(states) and optimizers and watched.outline is None:
            return None  # gradients accumulate, or a compiled step has not been announced
        del self._due[0]
        sizes = [(p.requires_grad, 0 if _is_lazy(p) else p.numel()) for p in model.parameters()]
        outline, watched.outline = watched.outline, hash((*sizes, *states))
        event = (
            None if outline == watched.outline else self.measure(model, optimizers, stepped=True)
        )
        # Mixed precision skips the first steps, so an optimizer's state may be yet to come.
        rest_s = 0 if young and not all(states) else _REST * (perf_counter() - began)
        self._look_at = perf_counter() + rest_s
        return event

    def measure(self, model: "Module", optimizers: Any, *, stepped: bool = False) -> ModelEvent:
        """`stepped` says that the model has had gradients, even if they are gone."""
        from trainvitals.sources.model.survey import Survey

        survey = Survey(model, optimizers, stepped=stepped)
        for part, error in survey.failures:
            self._run.warn(f"no size for the {part}: {describe(error)}", key=part)
        return self._with_flops(survey.event)

    def _with_flops(self, event: ModelEvent) -> ModelEvent:
        self._published_flops = dict(self._flops.figures)
        self._latest = replace(event, **self._published_flops)
        return self._latest


@dataclass
class _Watched:
    """What is kept of a watched model. None of it keeps the model alive."""

    first_batch: int
    optimizers: list[weakref.ref[Any]] = field(default_factory=list)
    outline: int | None = None  # a hash of what its size depends on, at the last measurement


def _is_lazy(parameter: Any) -> bool:
    return hasattr(parameter, "materialize")
