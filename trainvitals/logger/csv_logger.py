"""A replacement for Lightning's CSVLogger."""

import itertools
import multiprocessing.context
import os
import re
import sys
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.utilities import rank_zero_only

from trainvitals.integrations.lightning.packages import lightning_classes
from trainvitals.logger.experiment import Experiment, experiment_in
from trainvitals.pipeline.config.loader import Config, load_config, run_folder
from trainvitals.pipeline.faults import ConfigError
from trainvitals.pipeline.rundir.ownership import is_live

if TYPE_CHECKING:
    from lightning.pytorch.loggers import CSVLogger as AnyCsvLogger
else:

    class AnyCsvLogger(*lightning_classes("loggers", "CSVLogger")):
        """A CSVLogger of either package. Only for one is `trainer.log_dir` the version folder."""


_VERSION_FOLDER = re.compile(r"version_([0-9]+)(_.*)?")
_ranks: Any = rank_zero_only  # Lightning keeps the process's rank on this function


class _SilentExperiment:
    """What other ranks get as `experiment`: any call does nothing."""

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None

    def __getitem__(self, index: object) -> "_SilentExperiment":
        return self

    def __setitem__(self, index: object, value: object) -> None:
        pass


class VitalsLogger(AnyCsvLogger):
    """A logger that writes `metrics.csv` and `hparams.yaml` as CSVLogger does.

    Args:
        save_dir: The folder that holds `name`.
        name: The experiment's folder, which holds the version folders.
        version: A number or a folder name. By default, the next free number. An existing folder is
            continued.
        prefix: Put before every metric's name, with a hyphen.
        flush_logs_every_n_steps: How often `save` is called. Either way, a row is in the file
            within half a second.
        root_dir: Fabric's name for `save_dir`.
        config: A configuration whose sinks get the same rows.
    """

    def __init__(
        self,
        save_dir: str | os.PathLike[str] | None = None,
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
        flush_logs_every_n_steps: int = 100,
        *,
        root_dir: str | os.PathLike[str] | None = None,
        # LightningCLI tries these types in order.
        config: dict[str, Any] | str | os.PathLike[str] | None = None,
    ) -> None:
        folder = save_dir if root_dir is None else root_dir
        if folder is None or (save_dir is not None and root_dir is not None):
            raise TypeError("VitalsLogger needs one folder: save_dir, or root_dir as in Fabric")
        self._save_dir = os.fspath(folder)
        self._root_dir = self._save_dir
        self._fabric_style = root_dir is not None
        self._name = name or ""
        self._version = version
        self._prefix = prefix
        self._flush_logs_every_n_steps = flush_logs_every_n_steps
        self._config_source = config
        self._writer: Experiment | None = None
        self._versions()
        self._extra_sinks()

    @property
    def root_dir(self) -> str:
        return self._save_dir if self._fabric_style else os.path.join(self._save_dir, self.name)

    @property
    def log_dir(self) -> str:
        version = self.version
        folder = version if isinstance(version, str) else f"version_{version}"
        return os.path.join(self._save_dir.removeprefix("file://"), self.name, folder)

    @property
    def version(self) -> int | str:
        if self._version is not None:
            return self._version
        versions = self._versions()
        matches = map(_VERSION_FOLDER.fullmatch, os.listdir(versions) if versions.is_dir() else ())
        latest = max((int(m[1]) for m in matches if m and (versions / m[0]).is_dir()), default=-1)
        if _ranks.rank > 0:  # only rank 0 may claim one, and it may have done so already
            newest = versions / f"version_{latest}"
            claimed = newest.is_dir() and (is_live(newest) or not os.listdir(newest))
            return latest if claimed else latest + 1
        for number in itertools.count(latest + 1):
            try:
                (versions / f"version_{number}").mkdir(parents=True)
            except FileExistsError:  # another process was quicker
                continue
            except OSError as error:
                raise ConfigError(f"cannot write to {versions}: {error.strerror}") from None
            self._version = number
            break
        return self.version

    @property
    def experiment(self) -> Any:
        if _ranks.rank > 0:
            return _SilentExperiment()
        writer = self._own_writer()
        writer.open()
        return writer

    @torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if _ranks.rank == 0:
            if self._prefix and isinstance(metrics, Mapping):
                metrics = {f"{self._prefix}-{name}": value for name, value in metrics.items()}
            writer = self._writer or self._own_writer()
            writer.log_metrics(metrics, step)
            count, every = (
                step + 1 if type(step) is int else writer.rows,
                self._flush_logs_every_n_steps,
            )
            if every and count % every == 0:
                self.save()

    def log_hyperparams(self, params: dict[str, Any] | Namespace | None = None) -> None:
        if _ranks.rank == 0:
            self._own_writer().log_hparams(
                vars(params) if isinstance(params, Namespace) else params or {}
            )

    def save(self) -> None:
        """Returns once every row so far is in `metrics.csv`."""
        if self._writer is not None:
            self._writer.save()

    def finalize(self, status: str) -> None:
        """Writes everything and tidies the file. Logging may go on afterwards."""
        if self._writer is not None:
            failed = status == "failed"
            self._writer.close(sys.exc_info()[1] if failed else None, failed=failed)

    def __getstate__(self) -> dict[str, Any]:
        if multiprocessing.context.get_spawning_popen() is not None and _ranks.rank == 0:
            # As under ddp_spawn: the new rank 0 takes over the folder, and both sides know which.
            self.finalize("success")
            self._version = self.version
        return {**vars(self), "_writer": None}

    def _versions(self) -> Path:
        return run_folder(os.path.join(self._save_dir, self._name) or ".")

    def _extra_sinks(self) -> Config | None:
        return (
            None
            if self._config_source is None
            else load_config(self._config_source, self._versions())
        )

    def _own_writer(self) -> Experiment:
        if self._writer is None:
            self._writer = experiment_in(self.log_dir, self._extra_sinks())
        return self._writer
