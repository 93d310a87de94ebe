"""The figures that stand beside the loss in Lightning's progress bars."""

from typing import Any

from trainvitals.pipeline.events import StepEvent, wall_s
from trainvitals.pipeline.plugins import Shared

_WINDOW_S = 1.0


class ProgressBarFigures:
    """They are floats, since a user's own bar may format them as such."""

    def __init__(self, trainer: Any, shared: Shared) -> None:
        self._connector = trainer._logger_connector
        self._shared = shared
        self._batches = 0
        self._waited_s = self._total_s = 0.0

    def add(self, event: StepEvent) -> None:
        self._batches += 1
        self._waited_s += event.data_wait_s or 0.0
        self._total_s += wall_s(event)
        # Often at first, so that short runs show something and start-up soon drops out.
        if self._total_s >= _WINDOW_S or self._batches & (self._batches - 1) == 0:
            self._show()
            self._waited_s = self._total_s = 0.0

    def _show(self) -> None:
        # The public property would recompute the module's metrics, which can sync the device.
        shown = self._connector._progress_bar_metrics
        gpu = self._shared.own_gpu()
        util, memory = (gpu.util_pct, gpu.memory_used_bytes) if gpu else (None, None)
        for name, value in (
            ("gpu_util%", util),
            ("gpu_mem_GB", None if memory is None else memory / 1e9),
            ("data_wait%", 100 * self._waited_s / self._total_s if self._total_s else None),
        ):
            if value is None:
                shown.pop(name, None)
            else:
                shown[name] = round(float(value), 1)
