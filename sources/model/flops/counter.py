"""Counts a training batch's model FLOPs from the shapes in its forward pass."""

import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.flop_counter import FlopCounterMode

from trainvitals.pipeline.faults import describe

# Products of two tensors: each one that needs a gradient costs the forward pass's FLOPs again.
_PRODUCT = re.compile(
    r"linear|(__r?|linalg_)?matmul(__)?|(add|addb|b|badd)?mm_?|einsum|tensordot|inner"
    r"|conv(_transpose)?[123]d|convolution"
)
# Functions that hold several products, and other heavy ones, which must not pass for free.
_FUSED = re.compile(
    r".*(attention|_mm|_matmul|multi_dot|linear_cross_entropy).*|(lstm|gru|rnn_tanh|rnn_relu)(_cell)?"
    r"|bilinear|cdist|conv_tbc|fft_i?[rh]?fft[2n]?|matrix_(power|exp)"
    r"|(linalg_)?(solve.*|svd|eigh?|qr|p?inv(erse)?|cholesky|lstsq)"
)
_HARMLESS_NAMESPACES = {"aten", "prim", "profiler", "fsdp", "c10d", "_c10d_functional"}
_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_APPLY = vars(torch.autograd.Function)["apply"].__func__.__code__


class FlopCounter(TorchFunctionMode):
    """A mode that sees each torch function, and runs it unchanged.

    Each product is run again on meta tensors, for torch's own counter to count. The backward pass
    is reckoned from the forward, as MFU is defined, so recomputation counts for nothing.
    """

    def __init__(self, counting: Callable[[], bool] = lambda: True) -> None:
        super().__init__()
        self.flops = 0
        self.positions: int | None = None  # of the first input that was embedded
        self.uncounted: str | None = None  # why `flops` is incomplete
        self._counting = counting
        self._differentiated = False
        self._known: dict[object, int] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and self.uncounted is None:
            try:
                self._see(func, args, kwargs)
            except Exception as error:
                name = getattr(func, "__name__", "an operator")
                self.uncounted = f"{name} could not be counted ({describe(error)[:100]})"
        return func(*args, **kwargs)

    def _see(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if any(func is backward for backward in _BACKWARD):
            self._differentiated = True
            if kwargs.get("create_graph"):
                self.uncounted = "gradients of gradients are not counted"
            return
        # Inside an autograd Function's forward, both kinds of gradient are switched off.
        inside = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
        tracked = inside or torch.is_grad_enabled()
        if (self._differentiated and not tracked) or not self._counting():  # an optimizer's work
            return
        name = getattr(func, "__name__", "").partition(".")[0]
        if foreign := _foreign_operator(func) or (inside and _foreign_function()):
            self.uncounted = f"the custom operator {foreign} is not counted"
        elif name == "embedding" and self.positions is None:
            self.positions = next(t.numel() for t in args[:2] if not t.is_floating_point())
        elif (product := _PRODUCT.fullmatch(name)) or _FUSED.fullmatch(name):
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            if any(hasattr(t, "placements") or t.layout != torch.strided for t in tensors):
                self.uncounted = f"{name} is not counted on sparse or distributed tensors"
                return
            forward = self._forward_flops(func, args, kwargs)
            if not forward and not product:
                self.uncounted = f"the operator {name} is not counted"
            # Reentrant checkpointing hides which activations need gradients: take all to.
            needs = [
                tracked and (t.requires_grad or (inside and not isinstance(t, torch.nn.Parameter)))
                for t in tensors
            ]
            factors = needs[1:3] if "add" in name else needs[:2]
            self.flops += forward * (1 + (sum(factors) if product else 2 * any(needs)))

    def _forward_flops(self, func: Any, args: Any, kwargs: dict[str, Any]) -> int:
        key = (
            func,
            repr(tree_map(lambda v: v.shape if isinstance(v, Tensor) else v, (args, kwargs))),
        )
        if key not in self._known or _is_packed(args):
            args, kwargs = tree_map(_without_data, (args, kwargs))
            with torch.no_grad(), FlopCounterMode(display=False) as counter:
                func(*args, **kwargs)
            self._known[key] = counter.get_total_flops()
        return self._known[key]


def _without_data(value: Any) -> Any:
    if not isinstance(value, Tensor) or _is_lengths(value):
        return value
    # Autocast does not reach the meta device, where mixed types would be an error.
    dtype = torch.float32 if value.is_floating_point() else value.dtype
    return torch.empty(value.shape, dtype=dtype, device="meta")


def _is_lengths(value: Any) -> bool:
    """A packed sequence's batch sizes, whose values the count depends on."""
    return (
        isinstance(value, Tensor)
        and (value.dtype, value.dim()) == (torch.int64, 1)
        and value.is_cpu
    )


def _is_packed(args: Any) -> bool:
    return len(args) > 1 and _is_lengths(args[1])


def _foreign_operator(func: Any) -> str | None:
    if not isinstance(func, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        return None
    name = str(func)
    return None if name.partition(".")[0] in _HARMLESS_NAMESPACES else name


def _foreign_function() -> str | None:
    """The autograd Function that is running, unless torch's own: it may launch kernels unseen."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not _APPLY:
        frame = frame.f_back
    if frame is None:
        return None
    function = frame.f_locals["cls"]
    return None if function.__module__.startswith("torch.") else str(function.__name__)
