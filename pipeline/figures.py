"""How a field is declared to be a figure. Sinks, tables and charts read these declarations."""

import functools
import typing
from dataclasses import dataclass
from typing import Literal

Unit = Literal["", "s", "bytes", "bytes/s", "%", "frac", "W", "J", "C", "MHz"]


@dataclass(frozen=True)
class Figure:
    """A measured field's meaning, given as `Annotated[float | None, Figure(...)]`.

    `adds` says how readings combine. A `mean` is averaged, and a `sum` is added up, as is a `part`
    of a batch's wall time. Of a running `total` or a `latest` value, the last reading holds.
    """

    label: str
    unit: Unit = ""
    adds: Literal["mean", "sum", "part", "total", "latest"] = "mean"
    series: str | None = None  # its name in Prometheus, where that is not made from the field's
    exported: bool = True  # to Prometheus
    logged: bool = True  # to a Trainer's loggers
    charted: bool = False

    @property
    def heading(self) -> str:
        """The label as it starts a title or a sentence."""
        return self.label[:1].upper() + self.label[1:]


@functools.cache
def figures_of(struct: type) -> dict[str, Figure]:
    """The figures among a struct's fields, by the field's name."""
    hints = typing.get_type_hints(struct, include_extras=True)
    return {
        name: note
        for name, hint in hints.items()
        for note in getattr(hint, "__metadata__", ())
        if isinstance(note, Figure)
    }
