"""Follows one Trainer through one fit, validate, test or predict."""

from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter
from typing import Any

from trainvitals.integrations.lightning.progress_bar import ProgressBarFigures
from trainvitals.integrations.lightning.taps import Action, MethodTap, ProfilerTap
from trainvitals.pipeline.events import Stage
from trainvitals.pipeline.plugins import Shared
from trainvitals.sources.model.watch import ModelWatch
from trainvitals.sources.training.logged_values import MetricsLog
from trainvitals.sources.training.recorder import BatchTimer

_FETCH_SPANS: dict[str, Stage] = {
    "[_TrainingEpochLoop].train_dataloader_next": "train",
    "[_EvaluationLoop].val_next": "val",
    "[_EvaluationLoop].test_next": "test",
    "[_PredictionLoop].predict_next": "predict",
}


def _nothing() -> None:
    pass


class TrainerWatch:
    def __init__(
        self,
        trainer: Any,
        timer: BatchTimer,
        metrics: MetricsLog,
        shared: Shared,
        *,
        watch_model: Callable[[Any, Any], ModelWatch],
        on_logged: Callable[[int], None] | None,
        progress_bar: bool,
    ) -> None:
        self.timer = timer
        self.faults = shared.faults
        self.own_step: int | None = None  # the latest, if the module logs an x-axis of its own
        self._trainer = trainer
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._metrics = metrics
        self._shared = shared
        self._watch_model = watch_model
        self._on_logged = on_logged
        self._figures = ProgressBarFigures(trainer, shared) if progress_bar else None
        self._size: ModelWatch | None = None
        self._automatic = trainer.lightning_module.automatic_optimization
        self._epoch = 0
        self._wait_depth = 0
        self._wait_began = self._transfer_began = self._save_began = 0.0
        self._taps: list[MethodTap] = []
        device = trainer.strategy.root_device
        if device.type == "cuda":
            timer.use_device(device.index or 0)

    @property
    def step(self) -> int:
        """The loggers' x-axis, which is not `global_step` when there are two optimizers."""
        return int(self._epoch_loop._batches_that_stepped)

    def attach(self) -> None:
        trainer = self._trainer
        trainer.profiler = ProfilerTap(trainer.profiler, self._spans(), self.faults)
        # These create the loaders' iterators, outside any span that a profiler is told of.
        creators: list[tuple[Any, str, Stage]] = [
            (trainer.fit_loop, "setup_data", "train"),
            (self._epoch_loop, "on_run_start", "train"),
            (self._epoch_loop.val_loop, "reset", "val"),
            (trainer.validate_loop, "reset", "val"),
            (trainer.test_loop, "reset", "test"),
            (trainer.predict_loop, "reset", "predict"),
        ]
        for loop, name, stage in creators:
            around = partial(self._around_iterator, stage)
            self._taps.append(MethodTap(loop, name, around, self.faults))
        # Every row for the loggers passes here, even if there are none.
        connector = trainer._logger_connector
        self._taps.append(MethodTap(connector, "log_metrics", self._around_logging, self.faults))

    def detach(self) -> None:
        if type(self._trainer.profiler) is ProfilerTap:
            self._trainer.profiler = self._trainer.profiler.tapped
        for tap in self._taps:
            tap.remove()

    def loop_started(self, stage: Stage, loaders: Any) -> None:
        trainer = self._trainer
        self._shared.step = self.step
        self._epoch = trainer.current_epoch
        if self._size is None and not trainer.sanity_checking:
            self._size = self._watch_model(trainer.model, trainer.optimizers)
        if isinstance(loaders, Mapping):
            loaders = list(loaders.values())
        for index, loader in enumerate(loaders if isinstance(loaders, list | tuple) else [loaders]):
            self.timer.describe_loader(stage, index, loader)

    def batch_started(self, stage: Stage, batch: Any, index: int, dataloader: int) -> None:
        step = self._epoch_loop._batches_that_stepped
        self.timer.begin(stage, batch, (step, self._epoch, index, dataloader))

    def batch_ended(self, stage: Stage) -> None:
        # An evaluation's closing work belongs to its last batch, not to the next training batch.
        event = self.timer.end(hold=stage != "train")
        if self._metrics.queue.waiting:
            self._metrics.queue.poll()
        if event is not None and stage == "train":
            if self._figures is not None:
                self._figures.add(event)
            size = self._size
            if size is not None and not size.done and event.optimizer_s is not None:
                size.after_optimizer_step()

    def backward_ended(self) -> None:
        self.timer.switch("backward", None if self._automatic else "forward")

    def _spans(self) -> dict[str, tuple[Action, Action]]:
        trainer = self._trainer
        strategy = f"[Strategy]{type(trainer.strategy).__name__}"
        compute = (self._compute_started, self._compute_ended)
        spans: dict[str, tuple[Action, Action]] = {
            name: (self._wait_started, partial(self._wait_ended, stage))
            for name, stage in _FETCH_SPANS.items()
        }
        spans |= {f"{strategy}.{s}_step": compute for s in ("validation", "test", "predict")}
        spans["run_training_batch"] = compute
        spans[f"{strategy}.batch_to_device"] = (self._transfer_started, self._transfer_ended)
        spans["save_checkpoint"] = (self._save_started, self._save_ended)
        if not self._automatic:
            spans["optimizer_step"] = (_nothing, partial(self.timer.switch, "optimizer", "forward"))
        for kind, owner in (
            ("Module", trainer.lightning_module),
            ("DataModule", trainer.datamodule),
        ):
            name = f"[Lightning{kind}]{type(owner).__name__}.train_dataloader"
            spans[name] = (_nothing, self._loader_built)
        return spans

    def _wait_started(self) -> None:
        self._wait_depth += 1  # creating an iterator may prefetch
        if self._wait_depth == 1:
            self._wait_began = perf_counter()

    def _wait_ended(self, stage: Stage) -> None:
        self._wait_depth -= 1
        if self._wait_depth == 0:
            self.timer.clock.waited(stage, perf_counter() - self._wait_began)

    def _loader_built(self) -> None:
        """Building a dataset is set-up, and not waiting for a batch."""
        self._wait_began = perf_counter()

    def _around_iterator(self, stage: Stage, *_: Any) -> Action:
        self.timer.suspend()  # a batch that the module skipped has no end
        self._wait_started()
        return partial(self._wait_ended, stage)

    def _transfer_started(self) -> None:
        if self.timer.gpu is not None:
            self.timer.gpu.start()  # augmentation on the GPU, in the transfer hooks, is not idling
        self._transfer_began = perf_counter()

    def _transfer_ended(self) -> None:
        self.timer.clock.transferred(perf_counter() - self._transfer_began)

    def _compute_started(self) -> None:
        if self.timer.batch is not None:
            self.timer.clock.resume(self.timer.batch.times, perf_counter())

    def _compute_ended(self) -> None:
        self.timer.clock.pause(perf_counter())

    def _save_started(self) -> None:
        self._save_began = perf_counter()

    def _save_ended(self) -> None:
        self.timer.clock.checkpointed(perf_counter() - self._save_began)

    def _around_logging(self, metrics: Mapping[str, Any], step: Any = None) -> Action:
        """Publishes the row that Lightning's loggers get, on the same x-axis."""
        row, own_axis = dict(metrics), step is not None
        if step is None and (step := row.pop("step", None)) is None:
            step = self.step
            if row:
                row.setdefault("epoch", self._trainer.current_epoch)
        if row:
            self._metrics.log(row, step, block=False)
        if self._on_logged is None or own_axis or not self._trainer.loggers:
            return _nothing
        forward = self._on_logged

        def after_lightning() -> None:  # which has by now read any tensor itself
            if "step" in metrics:
                self.own_step = int(step)
            forward(int(step))

        return after_lightning
