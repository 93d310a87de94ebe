"""Counts a compiled model's FLOPs on a stand-in without data: compiled code cannot be seen."""

import copy
import random
from collections import OrderedDict
from typing import Any

import numpy
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from trainvitals.sources.model.flops.counter import FlopCounter


class _NoCollectives(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError("the model talks to other ranks")
        return func(*args, **(kwargs or {}))


class Replay:
    """The calls that one batch makes to a model, to be run again on fake tensors.

    A LightningModule is seldom called itself, so its children are listened to as well.
    """

    def __init__(self, model: Module) -> None:
        self._model = model
        self._calls: list[tuple[Module, bool, Any]] = []
        self._depth = 0
        self._hooks = []
        wrapper = _unwrapped(model) is not model
        for module in (model, *(() if wrapper else model.children())):
            self._hooks += [
                module.register_forward_pre_hook(self._entered, with_kwargs=True),
                module.register_forward_hook(self._left),
            ]

    def _entered(self, module: Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            self._depth += 1
            if self._depth == 1:
                self._calls.append((module, torch.is_grad_enabled(), (args, dict(kwargs))))

    def _left(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._depth -= 1

    def cancel(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def count(self) -> FlopCounter:
        self.cancel()
        counter = FlopCounter()
        seen = {id(p) for module, *_ in self._calls for p in module.parameters()}
        if any(p.dim() > 1 and id(p) not in seen for p in self._model.parameters()):
            counter.uncounted = "the model runs inside compiled code"
            return counter
        # A kernel that was handed a fake tensor's address would crash the device.
        with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            fake = FakeTensorMode(allow_non_fake_inputs=False)
        draws = random.getstate(), numpy.random.get_state()
        try:
            for module, gradients, call in self._calls:
                twin = _twin(module, fake)
                args, kwargs = tree_map_only(Tensor, fake.from_tensor, call)
                with (
                    torch.compiler.set_stance("force_eager"),
                    torch.set_grad_enabled(gradients),
                    fake,
                    _NoCollectives(),  # type: ignore[no-untyped-call]
                    counter,
                ):
                    twin(*args, **kwargs)
        except Exception as error:
            counter.uncounted = (
                f"the compiled model cannot run without data ({type(error).__name__})"
            )
        finally:
            random.setstate(draws[0])
            numpy.random.set_state(draws[1])
        return counter


def _unwrapped(model: Module) -> Module:
    """The model inside torch.compile's, DDP's and Fabric's wrappers."""
    inner = model._modules.get("_orig_mod", model._modules.get("_forward_module"))
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        inner = model.module
    return model if inner is None else _unwrapped(inner)


def _twin(module: Module, fake: FakeTensorMode) -> Module:
    """A module that shares no tensor, container or hook with `module`."""
    module = _unwrapped(module)
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        if name == "_modules":
            value = {key: None if m is None else _twin(m, fake) for key, m in value.items()}
        elif "_hooks" in name and isinstance(value, dict):
            value = OrderedDict()
        elif name in ("forward", "_compiled_call_impl"):  # these are bound to the original
            continue
        elif isinstance(value, Tensor | list | dict | set):
            own = value if isinstance(value, Tensor) else copy.copy(value)
            value = tree_map_only(Tensor, fake.from_tensor, own)
        vars(twin)[name] = value
    return twin
