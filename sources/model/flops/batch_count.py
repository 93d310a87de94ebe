"""Counts one training batch's FLOPs, in whichever way leaves its model undisturbed."""

import sys
from collections.abc import Callable

import torch
from torch import overrides
from torch.nn import Module
from torch.utils._device import DeviceContext

from trainvitals.sources.model.flops.counter import FlopCounter
from trainvitals.sources.model.flops.replay import Replay


class BatchCount:
    """A count that begins when it is made. `counting` says whether the model's work is running."""

    def __init__(self, model: Module, counting: Callable[[], bool]) -> None:
        self._counter = FlopCounter(counting)
        self._replay: Replay | None = None
        modules = list(model.modules())
        scripted = getattr(torch.jit, "ScriptModule", ())
        if any(isinstance(module, scripted) for module in modules):
            self._counter.uncounted = "TorchScript hides its operators"
        elif isinstance(model, torch.nn.DataParallel):
            self._counter.uncounted = "DataParallel runs the model on other threads"
        elif _anything_compiled() or _modes_in_use() or any(map(_has_fast_path, modules)):
            self._replay = Replay(model)
        else:
            overrides._push_mode(self._counter)  # type: ignore[no-untyped-call]

    def cancel(self) -> None:
        if self._replay is not None:
            self._replay.cancel()
        # The user may have entered a mode of their own since, and that one stays.
        modes = overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
        if self._counter in modes:
            for _ in modes:
                overrides._pop_mode()  # type: ignore[no-untyped-call]
            for mode in modes:
                if mode is not self._counter:
                    overrides._push_mode(mode)  # type: ignore[no-untyped-call]

    def finish(self) -> FlopCounter:
        self.cancel()
        counter = self._counter if self._replay is None else self._replay.count()
        if self._replay is None and _anything_compiled():
            counter.uncounted = counter.uncounted or "the model was compiled as it was counted"
        if not counter.flops:
            counter.uncounted = counter.uncounted or "no matrix product or convolution was seen"
        return counter


def _anything_compiled() -> bool:
    """A mode would make compiled code compile again, and would not see inside it."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is not None and bool(frames.input_codes.seen)


def _modes_in_use() -> bool:
    """Leaving a mode takes the innermost off the stack, which would be ours."""
    modes = overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return not all(isinstance(mode, DeviceContext) for mode in modes)


def _has_fast_path(module: Module) -> bool:
    """Frozen attention takes another path under a mode, and rounds differently there."""
    return isinstance(module, torch.nn.MultiheadAttention) and not module.training
