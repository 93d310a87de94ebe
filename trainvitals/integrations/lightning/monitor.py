"""The Lightning callback."""

import os
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainvitals.integrations.lightning.callback import TimingCallback
from trainvitals.integrations.lightning.follower import TrainerWatch
from trainvitals.integrations.lightning.packages import both
from trainvitals.pipeline.config.loader import Config, run_folder
from trainvitals.pipeline.faults import ConfigError, describe, say
from trainvitals.pipeline.plugins import Shared
from trainvitals.pipeline.rundir.claim import DEFAULT_PARENT, ClaimedFolder, claim, earlier_run
from trainvitals.pipeline.rundir.launch import Launch, detect_launch
from trainvitals.session import Session
from trainvitals.sinks.loggers import LoggersSink
from trainvitals.sinks.tensorboard.sink import TensorBoardSink
from trainvitals.wiring import configure

_TENSORBOARD_LOGGERS = both("loggers", "TensorBoardLogger")
_VERSIONED_LOGGERS = (*both("loggers", "CSVLogger"), *_TENSORBOARD_LOGGERS)


class VitalsMonitor(TimingCallback):
    """Records GPU and host readings, batch timing, model size and the module's metrics.

    Args:
        config: A path, the name of a shipped configuration, a dict of the YAML's shape, or None
            for the defaults.
        dir: The run directory. By default it is `vitals/` in a CSV or TensorBoard logger's version
            folder, or else a new folder under `vitals/`.
        progress_bar: Whether to show GPU use and data wait beside the loss.
    """

    def __init__(
        self,
        config: dict[str, Any]
        | str
        | os.PathLike[str]
        | None = None,  # LightningCLI tries in order
        *,
        dir: str | os.PathLike[str] | None = None,
        progress_bar: bool = True,
    ) -> None:
        self._arguments = config, dir
        self._config: Config | None = configure(config, dir)
        self._progress_bar = progress_bar
        self._session: Session | None = None
        self._dir: Path | None = None
        self._trainer: weakref.ref[Any] | None = None

    @property
    def dir(self) -> Path | None:
        """The run directory, once a Trainer has started in this process."""
        return self._dir

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(None)
        if self._another_is_in_charge(trainer):
            return
        session = self._session = self._start(trainer)
        bridges = session.runtime.plugins(LoggersSink)

        def forward(step: int) -> None:
            for bridge in bridges:
                bridge.forward(trainer.loggers, step)

        def before_close(error: BaseException | None) -> None:
            self._watch = None
            watch.detach()
            if bridges and error is None:
                session.runtime.bus.flush()
                forward(watch.step if watch.own_step is None else watch.own_step)

        try:
            self._watch = watch = TrainerWatch(
                trainer,
                session.timer,
                session.metrics,
                session.shared,
                watch_model=session.watch_model,
                on_logged=forward if bridges else None,
                progress_bar=self._progress_bar,
            )
            session.before_close = before_close
            watch.attach()
        except Exception as error:
            session.shared.faults.survived("source batch", error)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(exception)

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts afresh, and reads its configuration again: a plugin may not pickle."""
        return {**vars(self), "_config": None, "_session": None, "_watch": None, "_trainer": None}

    def _close(self, error: BaseException | None) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close(error)

    def _another_is_in_charge(self, trainer: Any) -> bool:
        return False

    def _start(self, trainer: Any) -> Session:
        config = self._config = self._config or configure(*self._arguments)
        launch = replace(
            detect_launch(),
            rank=trainer.global_rank,
            local_rank=trainer.local_rank,
            world_size=trainer.world_size,
            local_world_size=trainer.num_devices,
        )
        on_gpus = trainer.strategy.root_device.type == "cuda"
        shared = Shared(node_devices=tuple(trainer.device_ids) if on_gpus else None)
        announced = self._dir if self._trainer and self._trainer() is trainer else None
        root = config.dir or announced

        def start(place: Any) -> Session:
            wiring = _beside_tensorboard_loggers(config, trainer)
            return Session(wiring, launch, place, shared=shared, announced=announced)

        # Rank 0 settles the folder and tells the others: the one collective, and only at set-up.
        if trainer.is_global_zero:
            settled: tuple[Path, int] | str = "rank 0 could not start recording"
            try:
                session = start(lambda: _claim_first(trainer, launch, root))
                settled = session.runtime.place.root, session.runtime.place.attempt
            except ConfigError as error:
                settled = str(error)
                raise
            finally:
                if trainer.world_size > 1:
                    trainer.strategy.broadcast(settled)
        else:
            told = trainer.strategy.broadcast(None)
            if isinstance(told, str):
                raise ConfigError(told)
            session = start(lambda: claim(launch, told[0], attempt=told[1]))
        self._dir, self._trainer = session.runtime.place.root, weakref.ref(trainer)
        return session


class InjectedMonitor(VitalsMonitor):
    """What `trainvitals run` adds to a script that did not ask for it, so it never raises."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        try:
            super().setup(trainer, pl_module, stage)
        except Exception as error:
            say(f"not recording this Trainer: {describe(error)}")

    def _another_is_in_charge(self, trainer: Any) -> bool:
        monitors = [
            callback for callback in trainer.callbacks if isinstance(callback, VitalsMonitor)
        ]
        explicit = any(not isinstance(monitor, InjectedMonitor) for monitor in monitors)
        return explicit or monitors[0] is not self


def _claim_first(trainer: Any, launch: Launch, root: Path | None) -> ClaimedFolder:
    if root is not None:
        return claim(launch, root)
    for version in _version_folders(trainer, _VERSIONED_LOGGERS)[:1]:
        # A requeued job gets a new version from its logger, but continues our run.
        earlier = earlier_run(version.parent.glob(f"*/{DEFAULT_PARENT}"), launch)
        return claim(launch, earlier or version / DEFAULT_PARENT)
    return claim(
        launch, None, parent=(_local(trainer.default_root_dir) or Path.cwd()) / DEFAULT_PARENT
    )


def _version_folders(trainer: Any, classes: tuple[type, ...]) -> list[Path]:
    loggers: list[Any] = [logger for logger in trainer.loggers if isinstance(logger, classes)]
    return [folder for logger in loggers if (folder := _local(logger.log_dir))]


def _local(folder: str) -> Path | None:
    """None for a remote folder, which is Lightning's to use but not ours."""
    try:
        return run_folder(folder)
    except ConfigError:
        return None


def _beside_tensorboard_loggers(config: Config, trainer: Any) -> Config:
    """A live TensorBoard follows one file in a folder, so two writers must not share one."""
    if config.dir is None or not trainer.is_global_zero:
        return config
    if config.dir not in _version_folders(trainer, _TENSORBOARD_LOGGERS):
        return config
    sinks = [
        replace(entry, options={"dir": Path(DEFAULT_PARENT), **entry.options})
        if entry.cls is TensorBoardSink
        else entry
        for entry in config.sinks
    ]
    return replace(config, sinks=tuple(sinks))
