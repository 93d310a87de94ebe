"""The exact size of `torch.save(model.state_dict(), stream)`, without reading the weights."""

import contextlib
import io
import pickle
import types
from collections.abc import Sequence
from typing import IO, Any, cast

import torch
from torch import Tensor
from torch.nn import Module

from trainvitals.sources.model.guard import MetadataOnly, Refused

# Pickling a tensor of any other backend, such as XLA, copies it to the host.
_DEVICES_WITH_STORAGE = {"cpu", "cuda", "meta", "mps", "xpu"}
_SAVE_METHODS = ("state_dict", "_save_to_state_dict", "get_extra_state")


class _CountingStream:
    """Where a file would end. Torch seeks over the data that it skips."""

    def __init__(self) -> None:
        self.position = 0

    def write(self, data: Any) -> int:
        written = memoryview(data).nbytes
        self.position += written
        return written

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset if whence == io.SEEK_SET else self.position + offset
        return self.position

    def flush(self) -> None:
        pass


def checkpoint_bytes(model: Module, modules: Sequence[Module], tensors: Sequence[Tensor]) -> int:
    """`modules` and `tensors` are all of the model's, which must not be sharded."""
    for tensor in tensors:
        if tensor.device.type not in _DEVICES_WITH_STORAGE:
            raise Refused(f"saving would copy tensors from the {tensor.device.type} device")
        if getattr(getattr(tensor, "quant_state", None), "packing_format_for_cpu", False):
            raise Refused("state_dict() would repack the 4-bit weights")
    custom = any(map(_runs_own_code, modules))
    with MetadataOnly(tensors) if custom else contextlib.nullcontext():
        return _saved_bytes(model.state_dict())


def _runs_own_code(module: Module) -> bool:
    if module._state_dict_hooks or module._state_dict_pre_hooks or "state_dict" in vars(module):
        return True
    return any(getattr(type(module), name) is not getattr(Module, name) for name in _SAVE_METHODS)


def _saved_bytes(state: object) -> int:
    stream = _CountingStream()
    with contextlib.ExitStack() as stack:

        class Pickler(pickle.Pickler):
            """A pickler that leaves tensors' data out."""

            def dump(self, value: object) -> None:
                super().dump(value)
                # Only now, as the storages are about to be written: under `skip_data`, quantised
                # and nested tensors refuse to be pickled. The switch is local to this thread.
                stack.enter_context(torch.serialization.skip_data())

        pickling = types.SimpleNamespace(__name__="pickle", Pickler=Pickler)
        torch.save(state, cast(IO[bytes], stream), pickle_module=pickling)
    return stream.position
