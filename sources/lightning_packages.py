"""Lightning comes as two packages, and a Trainer accepts only its own package's classes."""

import contextlib
from importlib import import_module


def both(module: str, name: str) -> tuple[type, ...]:
    """The class from `lightning.pytorch`, and from `pytorch_lightning` if that imports."""
    classes = [getattr(import_module(f"lightning.pytorch.{module}"), name)]
    with contextlib.suppress(Exception):
        classes.append(getattr(import_module(f"pytorch_lightning.{module}"), name))
    return tuple(dict.fromkeys(classes))
