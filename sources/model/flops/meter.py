"""Decides when to count a model's FLOPs, and keeps the figures that MFU needs."""

import math
import sys
from statistics import fmean
from typing import TYPE_CHECKING, Any

from trainvitals.pipeline.events import StepEvent
from trainvitals.pipeline.faults import ConfigError
from trainvitals.pipeline.plugins import Run
from trainvitals.sources.model.flops.peaks import peak_flops_of

if TYPE_CHECKING:
    from trainvitals.sources.model.flops.batch_count import BatchCount

# After the first batch, which builds and compiles, and within the report's warm-up.
_COUNTED_BATCHES = 2
_MOST_SPREAD = 1.25


class FlopsMeter:
    """The source of a model event's FLOPs fields. It counts only if the device's peak is known."""

    def __init__(self, **given: float | None) -> None:
        for name, value in given.items():
            if value is not None and not 0 < value < math.inf:
                raise ConfigError(f"{name} must be a positive number, not {value}")
        self.figures: dict[str, Any] = {name: value for name, value in given.items() if value}
        self._supplied = bool(self.figures.keys() - {"peak_flops"})
        self._settled = False
        self._batches = 0
        self._count: BatchCount | None = None
        self._rates: dict[str, list[float]] = {"flops_per_token": [], "flops_per_sample": []}

    def wants(self) -> bool:
        """Is asked once for each training batch."""
        self._batches += 1
        return self._batches > 1 and not self._settled

    def begin(self, model: Any, run: Run) -> None:
        if self._batches < 2 or self._settled:
            return
        self._settled = True  # unless all goes well, so that a fault is not met again
        if "peak_flops" not in self.figures and run.device is not None:
            name = sys.modules["torch"].cuda.get_device_name(run.device)
            self.figures["peak_flops"] = peak_flops_of(name)
        if self.figures.get("peak_flops") and not self._supplied:
            from trainvitals.sources.model.flops.batch_count import BatchCount

            working = {("train", "forward"), ("train", "compute")}
            self._count = BatchCount(model, lambda: run.activity in working)

    def cancel(self) -> None:
        count, self._count = self._count, None
        if count is not None:
            count.cancel()
            self._settled = False

    def end(self, batch: StepEvent) -> None:
        count, self._count = self._count, None
        if count is None:
            return
        counter = count.finish()
        positions = batch.tokens + (batch.padding or 0) if batch.tokens else counter.positions
        for name, units in zip(self._rates, (positions, batch.samples), strict=True):
            if units:
                self._rates[name].append(counter.flops / units)
        counted = max(map(len, self._rates.values()))
        if counter.uncounted or not counted:
            self.figures["flops_note"] = counter.uncounted or "the batches' size is not known"
        elif counted < _COUNTED_BATCHES:
            self._settled = False
        elif steady := {
            name: fmean(rates)
            for name, rates in self._rates.items()
            if rates and max(rates) <= min(rates) * _MOST_SPREAD
        }:
            self.figures |= steady
        else:
            self.figures["flops_note"] = "the FLOPs of a sample differ from batch to batch"
