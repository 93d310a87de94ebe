"""Sees a plain loop's forward pass and optimizer step, through hooks on the watched objects."""

import functools
import logging
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from trainvitals.pipeline.events import Stage
from trainvitals.pipeline.faults import Faults
from trainvitals.sources.model.watch import ModelWatch
from trainvitals.sources.training.recorder import BatchTimer

_BATCHES_TO_AWAIT_OPTIMIZER = 100  # a compiled optimizer step never calls our hooks


class _Hook:
    """Returns None, never raises, and is nothing to the compiler or in a copy of the model."""

    def __init__(self, action: Callable[[], None], faults: Faults) -> None:
        self._action = action
        self._faults = faults
        self._compiling = sys.modules["torch"].compiler.is_dynamo_compiling

    def __call__(self, *_: Any) -> None:
        if not self._compiling():
            try:
                self._action()
            except Exception as error:
                self._faults.survived("source batch", error)

    def __reduce__(self) -> tuple[Any, ...]:
        # A log call at level 0 takes any arguments, does nothing, and loads without trainvitals.
        return functools.partial, (logging.getLogger("trainvitals").log, 0)


class PhaseHooks:
    """The model's hooks are in place only from a training batch's start to its optimizer step.

    TorchScript cannot compile a module that has them, and scripts save and export after the step.
    """

    def __init__(
        self,
        model: Any,
        optimizers: Sequence[Any],
        timer: BatchTimer,
        size: ModelWatch,
        faults: Faults,
    ) -> None:
        self._model = weakref.ref(model)
        self._timer = timer
        self._size = size
        self._batches_left = _BATCHES_TO_AWAIT_OPTIMIZER if optimizers else 1
        self._handles = []
        for wrapped in optimizers:
            optimizer = getattr(wrapped, "optimizer", wrapped)  # Fabric's and Accelerate's wrappers
            if hasattr(optimizer, "_optimizer_step_pre_hooks"):
                self._handles += [
                    optimizer.register_step_pre_hook(_Hook(self._before_step, faults)),
                    optimizer.register_step_post_hook(_Hook(self._after_step, faults)),
                ]
        # Put back under the same key each time, so that a compiled function's guards still hold.
        self._slots: list[tuple[dict[int, Any], int, _Hook]] = []
        # TorchScript refuses hooks, and is on its way out of torch.
        if not isinstance(model, getattr(sys.modules["torch"].jit, "ScriptModule", ())):
            for register, action in (
                (model.register_forward_pre_hook, self._before_forward),
                (model.register_forward_hook, self._after_forward),
            ):
                handle = register(hook := _Hook(action, faults))
                self._slots.append((handle.hooks_dict_ref(), handle.id, hook))
        self.disarm()

    def device(self) -> Any:
        model = self._model()
        parameter = None if model is None else next(model.parameters(), None)
        return None if parameter is None else parameter.device

    def arm(self) -> None:
        for hooks, key, hook in self._slots:
            hooks[key] = hook

    def disarm(self) -> None:
        for hooks, key, _ in self._slots:
            hooks.pop(key, None)

    def remove(self) -> None:
        self.disarm()
        for handle in self._handles:
            handle.remove()

    def batch_ended(self, stage: Stage) -> None:
        self.disarm()
        if stage == "train" and not self._size.done:
            self._batches_left -= 1
            if self._batches_left == 0:
                self._size.after_optimizer_step()

    def _before_forward(self) -> None:
        self._timer.switch(None, "forward")

    def _after_forward(self) -> None:
        if sys.modules["torch"].is_grad_enabled():
            self._timer.switch("forward", "backward")

    def _before_step(self) -> None:
        self.disarm()
        self._timer.switch("backward", "optimizer")

    def _after_step(self) -> None:
        self._timer.switch("optimizer", None)
        if not self._size.done:
            self._size.after_optimizer_step()
