"""Sees a plain loop's forward pass, backward pass and optimizer step, on the watched objects."""

import functools
import logging
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainvitals import Recorder

_MOST_OUTPUTS = 4


class _Hook:
    """A hook that returns None, never raises, and is nothing to the compiler."""

    def __init__(self, action: Callable[..., None], recorder: "Recorder") -> None:
        self._action = recorder.guard(action)
        self._compiling = sys.modules["torch"].compiler.is_dynamo_compiling

    def __call__(self, *args: Any) -> None:
        if not self._compiling():
            self._action(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        # A log call at level 0 takes any arguments, does nothing, and loads without trainvitals.
        return functools.partial, (logging.getLogger("trainvitals").log, 0)


def _without_ours(hooks: Mapping[int, Any], protocol: int) -> tuple[Any, ...]:
    """How a module's hooks are pickled or copied while ours are among them."""
    theirs = [(key, hook) for key, hook in hooks.items() if not isinstance(hook, _Hook)]
    return OrderedDict, (), None, None, iter(theirs)


class PhaseHooks:
    """The hooks on one model and its optimizers.

    The model's are in place only from a training batch's start to its optimizer step: TorchScript
    cannot compile a module that has them, and scripts export after the step. No copy has them.
    """

    def __init__(self, model: Any, optimizers: Sequence[Any], recorder: "Recorder") -> None:
        self._torch = sys.modules["torch"]
        self._recorder = recorder
        self._in_backward = self._has_closure = False
        self._backward_hook = _Hook(self._before_backward, recorder)
        self._handles = []
        for wrapped in optimizers:
            optimizer = getattr(wrapped, "optimizer", wrapped)  # Fabric's and Accelerate's wrappers
            if hasattr(optimizer, "_optimizer_step_pre_hooks"):
                self._handles += [
                    optimizer.register_step_pre_hook(_Hook(self._before_step, recorder)),
                    optimizer.register_step_post_hook(_Hook(self._after_step, recorder)),
                ]
        # Put back under the same key each time, so that a compiled function's guards still hold.
        self._slots: list[tuple[Any, int, _Hook]] = []
        # TorchScript refuses hooks, and is on its way out of torch.
        if not isinstance(model, getattr(self._torch.jit, "ScriptModule", ())):
            for register, action in (
                (model.register_forward_pre_hook, self._before_forward),
                (model.register_forward_hook, self._after_forward),
            ):
                handle = register(hook := _Hook(action, recorder))
                hooks = handle.hooks_dict_ref()
                hooks.__reduce_ex__ = functools.partial(_without_ours, hooks)
                self._slots.append((hooks, handle.id, hook))
        self.arm(False)

    def arm(self, armed: bool) -> None:
        self._in_backward = False
        for hooks, key, hook in self._slots:
            if armed:
                hooks[key] = hook
            else:
                hooks.pop(key, None)

    def remove(self) -> None:
        self.arm(False)
        for hooks, _, _ in self._slots:
            vars(hooks).pop("__reduce_ex__", None)
        for handle in self._handles:
            handle.remove()

    def _before_forward(self, *_: Any) -> None:
        if not self._in_backward:  # activation checkpointing runs it again there
            self._recorder.phase("forward")

    def _after_forward(self, model: Any, inputs: Any, output: Any) -> None:
        if self._in_backward:
            return
        self._recorder.phase("compute")
        if isinstance(output, Mapping):
            output = list(output.values())
        for value in output[:_MOST_OUTPUTS] if isinstance(output, list | tuple) else [output]:
            if (node := getattr(value, "grad_fn", None)) is not None:
                node.register_prehook(self._backward_hook)

    def _before_backward(self, *_: Any) -> None:
        if not self._in_backward:
            # Queued twice over, so that it follows the callback in which DDP waits for the others.
            queue = self._torch.autograd.Variable._execution_engine.queue_callback
            queue(lambda: queue(_Hook(self._after_backward, self._recorder)))
            self._in_backward = True
            self._recorder.phase("backward")

    def _after_backward(self) -> None:
        self._in_backward = False
        self._recorder.phase("compute")

    def _before_step(self, optimizer: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        # A closure's passes are inside the step, and its end cannot be seen.
        self._has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        if not self._has_closure:
            if not self._in_backward:
                self.arm(False)
            self._recorder.phase("optimizer")

    def _after_step(self, *_: Any) -> None:
        if self._has_closure:
            self.arm(False)
        self._recorder.phase("backward" if self._in_backward else "compute")
