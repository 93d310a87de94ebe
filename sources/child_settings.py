"""The settings that `multiprocessing` pickles for each child that it spawns.

An entry with a `__reduce__` runs code in a loader's worker, with no change to the loader.
"""

import multiprocessing
from typing import Any


def child_settings() -> dict[str, Any] | None:
    """None on a Python that keeps them elsewhere."""
    settings = getattr(multiprocessing.current_process(), "_config", None)
    return settings if isinstance(settings, dict) else None
