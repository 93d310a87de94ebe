"""Finds the model that an optimizer trains, and hears of its calls without giving it a hook."""

import gc
import weakref
from typing import Any

import torch
from torch.nn import Module

from trainvitals.autoload.torch_hooks import CALL_SLOT, built_modules, never_compiled, tell

_compiling = torch.compiler.is_dynamo_compiling


def parameter_ids(optimizer: Any) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def steps_taken(optimizer: Any) -> int:
    """The count that an optimizer such as Adam keeps, from which a resumed script goes on."""
    state = next(iter(optimizer.state.values()), None)
    step: Any = state.get("step") if isinstance(state, dict) else None
    readable = type(step) is int or (type(step) is torch.Tensor and step.is_cpu and not step.dim())
    return int(step) if readable else 0


def holds_any(module: Module, parameters: set[int]) -> bool:
    return any(id(parameter) in parameters for parameter in module.parameters())


def owners(parameters: set[int]) -> list[Module]:
    """The outermost modules that hold any of these parameters, largest first."""
    # The collector knows of copied and unpickled modules too, but of none after `gc.freeze()`.
    seen = {id(o): o for o in gc.get_objects() if issubclass(type(o), Module)} | dict(built_modules)
    modules = list(filter(_is_built, seen.values()))
    inner = {id(child) for module in modules for child in module._modules.values()}
    found = [m for m in modules if id(m) not in inner and holds_any(m, parameters)]
    return sorted(found, key=lambda module: -sum(1 for _ in module.parameters()))


def _is_built(module: Module) -> bool:
    return {"_modules", "_parameters"} <= vars(module).keys()


class CallTap:
    """A listener to one module's calls.

    A forward hook would be pickled with the model, refused by TorchScript, and compiled.
    """

    def __init__(self, module: Module) -> None:
        self.module = weakref.ref(module)
        self.compiled = vars(module).get(CALL_SLOT)  # by `module.compile()`
        vars(module)[CALL_SLOT] = self

    @never_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        call = self.compiled or module._call_impl
        if _compiling():
            return call(*args, **kwargs)
        tell("forward_began", module, args, kwargs)
        try:
            return call(*args, **kwargs)
        finally:
            tell("forward_ended")

    def remove(self) -> None:
        module = self.module()
        if module is not None and vars(module).get(CALL_SLOT) is self:
            del vars(module)[CALL_SLOT]
            if self.compiled is not None:
                vars(module)[CALL_SLOT] = self.compiled

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()
