"""Lightning's callback hooks, passed on to a TrainerWatch. None of them can raise."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from trainvitals.integrations.lightning.follower import TrainerWatch
from trainvitals.integrations.lightning.packages import both
from trainvitals.pipeline.events import Stage

if TYPE_CHECKING:
    from lightning.pytorch import Callback as AnyCallback
else:

    class AnyCallback(*both("callbacks", "Callback")):
        """A callback to either package."""


def _hook(action: Callable[..., None]) -> Callable[..., None]:
    """Makes a callback method of `action(watch, trainer, ...)`."""

    def hook(
        self: "TimingCallback", trainer: Any, pl_module: Any, *args: Any, **kwargs: Any
    ) -> None:
        watch = self._watch
        if watch is not None:
            try:
                action(watch, trainer, *args, **kwargs)
            except Exception as error:
                watch.faults.survived("source batch", error)

    return hook


def _inner_hook(action: Callable[..., None]) -> Callable[..., None]:
    """Under manual optimization it runs inside `training_step`, which may be compiled."""
    return torch.compiler.disable(_hook(action))  # type: ignore[no-any-return, no-untyped-call]


def _loop_start(stage: Stage, loaders: str) -> Callable[..., None]:
    return _hook(lambda watch, trainer: watch.loop_started(stage, getattr(trainer, loaders)))


def _batch_start(stage: Stage) -> Callable[..., None]:
    def action(
        watch: TrainerWatch, _: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        watch.batch_started(stage, batch, batch_idx, dataloader_idx)

    return _hook(action)


def _batch_end(stage: Stage) -> Callable[..., None]:
    return _hook(lambda watch, *_, **__: watch.batch_ended(stage))


_loop_end = _hook(lambda watch, _: watch.timer.release(loop_ended=True))


class TimingCallback(AnyCallback):
    _watch: TrainerWatch | None = None

    # Both, since a fit that resumes in mid-epoch starts no epoch.
    on_train_start = on_train_epoch_start = _loop_start("train", "train_dataloader")
    on_train_batch_start = _batch_start("train")
    on_before_backward = _inner_hook(lambda watch, *_: watch.timer.switch("forward", "backward"))
    on_after_backward = _inner_hook(lambda watch, _: watch.backward_ended())
    on_before_optimizer_step = _inner_hook(lambda watch, *_: watch.timer.switch(None, "optimizer"))
    on_train_batch_end = _batch_end("train")

    on_validation_start = _loop_start("val", "val_dataloaders")
    on_validation_batch_start = _batch_start("val")
    on_validation_batch_end = _batch_end("val")
    on_validation_end = _loop_end

    on_test_start = _loop_start("test", "test_dataloaders")
    on_test_batch_start = _batch_start("test")
    on_test_batch_end = _batch_end("test")
    on_test_end = _loop_end

    on_predict_start = _loop_start("predict", "predict_dataloaders")
    on_predict_batch_start = _batch_start("predict")
    on_predict_batch_end = _batch_end("predict")
    on_predict_end = _loop_end
