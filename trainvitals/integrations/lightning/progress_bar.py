"""The figures that stand beside the loss in Lightning's progress bars."""

from collections.abc import Callable

from trainvitals import Recorder, Run, StepEvent

_WINDOW_S = 1.0


class ProgressBarFigures:
    """The bar's extra figures. They are floats, since a user's own bar may format them so."""

    def __init__(self, shown: Callable[[], dict[str, float]], recorder: Recorder) -> None:
        self._shown = shown  # the public property would recompute metrics, and sync the device
        self._recorder = recorder
        self._timed = False
        self._batches = 0
        self._waited_s = self._total_s = 0.0
        self._gpu_times = (0.0, 0.0, 0.0)
        self._gpu_wait_frac: float | None = None
        self._on_accelerator = False

    def add(self, event: StepEvent) -> None:
        self._batches += 1
        self._waited_s += event.data_wait_s or 0.0
        self._timed = event.data_wait_s is not None
        self._total_s += event.wall_s
        # Often at first, so that short runs show something and start-up soon drops out.
        if self._total_s >= _WINDOW_S or self._batches & (self._batches - 1) == 0:
            self._on_accelerator = event.device is not None
            self._show()
            self._waited_s = self._total_s = 0.0

    def _show(self) -> None:
        shown, run = self._shown(), self._recorder.run
        gpu = run.gpu if run else None
        util, memory = (gpu.util_pct, gpu.memory_used_bytes) if gpu else (None, None)
        wait_frac = self._wait_frac(run, util) if run and self._timed else None
        for name, value in (
            ("gpu_util%", util),
            ("gpu_mem_GB", None if memory is None else memory / 1e9),
            ("data_wait%", None if wait_frac is None else 100 * wait_frac),
        ):
            if value is None:
                shown.pop(name, None)
            else:
                shown[name] = round(float(value), 1)

    def _wait_frac(self, run: Run, util_pct: float | None) -> float | None:
        """The host's wait costs an accelerator nothing while work is queued, so it is not shown."""
        if not self._on_accelerator:
            return self._waited_s / self._total_s
        if (times := run.gpu_times) is not None and times[0] > self._gpu_times[0]:
            total, fetching, starved = (a - b for a, b in zip(times, self._gpu_times, strict=True))
            # Time in a fetch with work queued is the loader's own kernels, unless the GPU idles.
            idle = 0.0 if util_pct is None else 1 - util_pct / 100
            self._gpu_times = times
            self._gpu_wait_frac = max(starved / total, min(fetching / total, idle))
        return self._gpu_wait_frac
