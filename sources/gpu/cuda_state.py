"""Whether the program has started CUDA, found out without importing torch or starting it."""

import sys
from typing import Any


def started_cuda() -> Any:
    """`torch.cuda`, if the program has started CUDA already. Asking it earlier would start it."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    is_initialized = getattr(cuda, "is_initialized", None)  # torch may be half imported
    return cuda if is_initialized is not None and is_initialized() else None
