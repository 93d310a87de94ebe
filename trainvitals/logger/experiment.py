"""What `VitalsLogger.experiment` is: the writer of one version folder."""

import os
import sys
import weakref
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch.core.saving import save_hparams_to_yaml

from trainvitals.pipeline import exit_hooks
from trainvitals.pipeline.config.loader import Config, SinkEntry
from trainvitals.pipeline.ending import ending_of
from trainvitals.pipeline.events import RunEvent
from trainvitals.pipeline.faults import Faults
from trainvitals.pipeline.rundir.claim import claim
from trainvitals.pipeline.rundir.launch import detect_launch
from trainvitals.pipeline.runtime import Runtime
from trainvitals.sinks.csv.sink import CsvSink, LightningCsvSink
from trainvitals.sources.training.logged_values import MetricsLog

_by_folder: "weakref.WeakValueDictionary[str, Experiment]" = weakref.WeakValueDictionary()


def experiment_in(log_dir: str, extra_sinks: Config | None) -> "Experiment":
    """One a folder in each process, so that a logger and its copies share a writer."""
    key = os.path.realpath(log_dir)
    experiment = _by_folder.get(key)
    if experiment is None:
        experiment = _by_folder[key] = Experiment(log_dir, extra_sinks)
    elif experiment.metrics_log is None:
        experiment.extra_sinks = extra_sinks
    return experiment


class Experiment:
    """The writer of one version folder."""

    NAME_METRICS_FILE = "metrics.csv"
    NAME_HPARAMS_FILE = "hparams.yaml"

    def __init__(self, log_dir: str, extra_sinks: Config | None) -> None:
        self.log_dir = log_dir
        self.metrics_file_path = os.path.join(log_dir, self.NAME_METRICS_FILE)
        self.hparams: dict[str, Any] = {}
        self.extra_sinks = extra_sinks
        self.metrics_log: MetricsLog | None = None
        self._folder = Path(log_dir).absolute()
        self._runtime: Runtime | None = None
        self._faults = Faults()
        self._has_opened = False
        self._rows = 0

    def open(self) -> None:
        """Only the first start may raise: a later one comes in the middle of a run."""
        if self._runtime is not None:
            return
        try:
            self._start()
        except Exception as error:
            if not self._has_opened:
                raise
            self._faults.survived("logger", error)
        self._has_opened = True

    def log_metrics(self, metrics_dict: Mapping[str, Any], step: int | None = None) -> None:
        if self.metrics_log is None:
            self.open()
        try:
            if self.metrics_log is not None:
                self.metrics_log.log(metrics_dict, self._rows if step is None else step)
        except Exception as error:
            self._faults.survived("logger", error)
        self._rows += 1

    def log_hparams(self, params: dict[str, Any]) -> None:
        self.hparams.update(params)
        spare = self._folder / f".{self.NAME_HPARAMS_FILE}.new"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                save_hparams_to_yaml(spare, self.hparams)
                spare.replace(self._folder / self.NAME_HPARAMS_FILE)
            finally:
                spare.unlink(missing_ok=True)
        except Exception as error:
            self._faults.survived("logger", error)

    def save(self) -> None:
        """Does not wait: rows reach the file by themselves within half a second."""

    def close(self, error: BaseException | None = None, *, failed: bool = False) -> None:
        runtime, metrics_log = self._runtime, self.metrics_log
        self._runtime = self.metrics_log = None
        if runtime is not None and metrics_log is not None:
            exit_hooks.forget(self)
            metrics_log.queue.close()
            unexplained = failed and error is None
            runtime.close(
                RunEvent(phase="end", status="failed") if unexplained else ending_of(error)
            )

    def disown(self) -> None:
        self._inherited, self._runtime, self.metrics_log = self._runtime, None, None

    def _start(self) -> None:
        table = SinkEntry.internal(
            self.NAME_METRICS_FILE,
            LightningCsvSink(),
            inputs=frozenset({"metrics"}),
            when_full="wait",
        )
        extra_sinks = self.extra_sinks or Config()
        # A csv sink in this folder would write the same metrics.csv.
        others = [
            e for e in extra_sinks.sinks if not issubclass(e.cls, CsvSink) or e.options.get("dir")
        ]
        config = replace(extra_sinks, sources=(), sinks=(table, *others))
        launch = replace(detect_launch(), rank=0, local_rank=0, world_size=1, local_world_size=1)
        runtime = Runtime(
            config, launch, lambda: claim(launch, self._folder), is_logger=True, faults=self._faults
        )
        runtime.start(sys.orig_argv if self.extra_sinks else None)
        self._runtime = runtime
        self.metrics_log = MetricsLog(runtime.run, self._faults, runtime.bus.publish)
        exit_hooks.remember(self)
