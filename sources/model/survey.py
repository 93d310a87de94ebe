"""Fills a `model` event part by part, so that a part that fails leaves the others."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from trainvitals.pipeline.events import ModelEvent
from trainvitals.sources.model.checkpoint import checkpoint_bytes
from trainvitals.sources.model.optimizer import (
    is_deepspeed,
    state_bytes,
    state_of,
    unwrapped_optimizers,
)
from trainvitals.sources.model.packed import packed_size
from trainvitals.sources.model.shards import Parameters, find_parameters, with_sharding_wrapper
from trainvitals.sources.model.tensors import Size, is_distributed, size_of, total

_WRAPPED_MODULE = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "_FabricModule": "_original_module",
}


class Survey:
    """One measurement: `event`, and in `failures` each part that it lacks, with the reason."""

    def __init__(self, model: Module, optimizers: Any, *, stepped: bool = False) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self._model = model
        self._modules = list(with_sharding_wrapper(model).modules())
        self._optimizers = unwrapped_optimizers(optimizers)
        self._stepped = stepped and bool(self._optimizers)
        self._fields: dict[str, Any] = {"name": _name(model)}
        self.failures: list[tuple[str, Exception]] = []

        self._attempt("buffers", self._count_buffers)
        if self._attempt("parameters", self._find_parameters):
            self._attempt("parameters", self._count_parameters)
            self._attempt("gradients", self._count_gradients)
            self._attempt("optimizer state", self._count_optimizer_state)
            if self._found.sharding is None:  # otherwise `state_dict()` may gather
                self._attempt("checkpoint", self._count_checkpoint)
        self.event = ModelEvent(**self._fields)

    def _attempt(self, part: str, measure: Callable[[], None]) -> bool:
        try:
            measure()
        except Exception as error:
            # A traceback would keep the frames, and so the tensors, alive in a cycle.
            self.failures.append((part, error.with_traceback(None)))
            return False
        return True

    def _set_bytes(self, part: str, size: Size) -> None:
        self._fields[f"{part}_bytes"] = size.whole_bytes
        self._fields[f"local_{part}_bytes"] = size.local_bytes

    def _buffers(self) -> list[Tensor]:
        buffers = (b for module in self._modules for b in module._buffers.values())
        return list({id(b): b for b in buffers if b is not None}.values())

    def _count_buffers(self) -> None:
        self._set_bytes("buffer", size_of(b for b in self._buffers() if not is_lazy(b)))

    def _find_parameters(self) -> None:
        self._found: Parameters = find_parameters(self._modules)
        self._fields.update(
            sharding=self._found.sharding,
            lazy_parameters=len(self._found.lazy) or None,
            meta_parameters=sum(p.is_meta for p in self._found.shaped) or None,
        )

    def _count_parameters(self) -> None:
        found = self._found
        size = total(
            [
                size_of(found.shaped),
                packed_size(self._modules),
                Size(local_bytes=found.padding_bytes),
                *(piece.size for piece in found.slices),
            ]
        )
        trainable = size_of(p for p in found.shaped if p.requires_grad).values
        trainable += sum(s.size.values for s in found.slices if s.parameter.requires_grad)
        self._fields.update(parameters=size.values, trainable_parameters=trainable)
        self._set_bytes("parameter", size)

    def _count_gradients(self) -> None:
        found = self._found
        gradients = [p.grad for p in found.shaped if p.is_leaf and p.grad is not None]
        pieces = [piece.size for piece in found.slices if piece.has_gradient]
        if gradients or pieces:
            self._stepped = True
            self._set_bytes("gradient", total([size_of(gradients), *pieces]))
        elif self._stepped or any(state_of(optimizer) for optimizer in self._optimizers):
            # They have been released, and will have their parameters' shapes and types again.
            sizes = [size_of([p]) for p in found.shaped if p.requires_grad]
            sizes += [piece.size for piece in found.slices if piece.parameter.requires_grad]
            self._set_bytes("gradient", total(sizes))
            if not found.slices and any(map(is_deepspeed, self._optimizers)):
                del self._fields["local_gradient_bytes"]  # ZeRO-2 splits them out of sight

    def _count_optimizer_state(self) -> None:
        sliced = {id(piece.parameter): piece.size.values for piece in self._found.slices}
        trainable = self._fields.get("trainable_parameters")
        sizes = [state_bytes(optimizer, sliced, trainable) for optimizer in self._optimizers]
        local = sum(size.local for size in sizes)
        if local or (sizes and self._stepped):  # no state before a step is not a size of zero
            self._fields["local_optimizer_bytes"] = local
            if all(size.whole is not None for size in sizes):
                self._fields["optimizer_bytes"] = sum(size.whole or 0 for size in sizes)

    def _count_checkpoint(self) -> None:
        tensors = [*self._found.shaped, *self._buffers()]
        if not any(map(is_distributed, tensors)):
            self._fields["checkpoint_bytes"] = checkpoint_bytes(self._model, self._modules, tensors)


def _name(model: Module) -> str:
    while True:
        wrapped = (_WRAPPED_MODULE.get(base.__name__) for base in type(model).__mro__)
        inner = dict(model._modules.items()).get(next(filter(None, wrapped), ""))
        if inner is None:
            break
        model = inner
    # FSDP2 puts the module in a new subclass.
    return type(model).__name__.removeprefix("FSDP" if hasattr(model, "_get_fsdp_state") else "")
