"""One attempt as the training thread sees it: the runtime, and what feeds it from there."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainvitals.pipeline import exit_hooks
from trainvitals.pipeline.config.loader import Config, SinkEntry
from trainvitals.pipeline.ending import ending_of
from trainvitals.pipeline.events import BUILT_IN_KINDS
from trainvitals.pipeline.faults import say
from trainvitals.pipeline.plugins import Shared
from trainvitals.pipeline.rundir.claim import ClaimedFolder
from trainvitals.pipeline.rundir.launch import DIR_VARIABLE, Launch
from trainvitals.pipeline.runtime import Runtime
from trainvitals.report.live import LiveAnalysis
from trainvitals.sources.allocator import AllocatorSource
from trainvitals.sources.model.source import ModelSource
from trainvitals.sources.model.watch import ModelWatch
from trainvitals.sources.training.logged_values import MetricsLog
from trainvitals.sources.training.recorder import BatchSource, BatchTimer
from trainvitals.wiring import gaps_for_report

_ANALYSED = frozenset(BUILT_IN_KINDS) - {"metrics"}


class Session:
    def __init__(
        self,
        config: Config,
        launch: Launch,
        claim: Callable[[], ClaimedFolder],
        *,
        shared: Shared | None = None,
        announced: Path | None = None,
    ) -> None:
        """Starts recording. `announced` is a folder that the user has already been told of."""
        self.closed = False
        self.disowned = False
        self.before_close: Callable[[BaseException | None], None] | None = None
        self._summary = config.summary and launch.rank == 0
        self._analysis = LiveAnalysis(lambda finding: self.runtime.publish(finding))
        analysis = SinkEntry.internal(
            "_analysis", self._analysis, inputs=_ANALYSED, when_full="wait", tick_s=9.0
        )
        self.runtime = runtime = Runtime(
            replace(config, sinks=(*config.sinks, analysis)), launch, shared or Shared(), claim
        )
        self.shared = runtime.shared
        self.metrics = MetricsLog(runtime.run, runtime.bus.publish)
        runtime.start(sys.orig_argv)
        exit_hooks.remember(self)
        # The first batch needs these, and may come before a poller's thread has started.
        for source in (*runtime.plugins(AllocatorSource), *runtime.plugins(ModelSource)):
            source.open(runtime.run)
        self.timer = BatchTimer(
            runtime.run,
            runtime.bus.publish,
            runtime.publish,
            next(iter(runtime.plugins(BatchSource)), None),
            next(iter(runtime.plugins(AllocatorSource)), None),
        )
        known = (str(announced), os.environ.get(DIR_VARIABLE))
        if launch.rank == 0 and str(runtime.place.root) not in known:
            for line in (f"recording to {runtime.place.root}", *gaps_for_report(config)):
                say(line)

    def watch_model(self, model: Any, optimizers: Sequence[Any]) -> ModelWatch:
        source = next(iter(self.runtime.plugins(ModelSource)), None)
        return ModelWatch(source, model, optimizers, self.runtime.publish, self.shared.faults)

    def flush(self) -> None:
        if not self.closed:
            self._guarded(self.metrics.queue.drain, self.timer.flush)
            self.runtime.bus.flush()

    def close(self, error: BaseException | None = None) -> None:
        """Safe to call twice, and raises nothing of its own."""
        if self.closed:
            return
        self.closed = True
        exit_hooks.forget(self)
        if (before_close := self.before_close) is not None:
            self._guarded(lambda: before_close(error))
        self._guarded(self.metrics.queue.close, self.timer.close)
        summary: list[str] = []
        self.runtime.close(ending_of(error), lambda: summary.append(self._analysis.conclude()))
        if self._summary:
            for line in "".join(summary).splitlines():
                say(line)

    def disown(self) -> None:
        self.closed = self.disowned = True
        self.runtime.bus.shut()

    def _guarded(self, *chores: Callable[[], None]) -> None:
        for chore in chores:
            try:
                chore()
            except Exception as error:
                self.shared.faults.survived("source batch", error)
