"""The report's analysis, run beside training on one rank's events."""

import shlex
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from trainvitals.pipeline.events import Event, FindingEvent, MetricsEvent
from trainvitals.pipeline.plugins import Run, Sink
from trainvitals.report.aggregate.history import Folder, History, tightest_forecast
from trainvitals.report.render.sentences import VERDICT_NAMES, cost_line, forecast_line, pace_line
from trainvitals.report.results import Cost, Finding
from trainvitals.report.rules.costs.registry import all_costs
from trainvitals.report.rules.findings.gpus import IDLE_S
from trainvitals.report.rules.registry import Live, derived_findings
from trainvitals.report.rules.summary import RunSummary
from trainvitals.report.rules.verdict import judge
from trainvitals.report.units import one_line, percent

_JUDGE_EVERY_S = 60.0
_SMALLEST_COST_FRAC = 0.05
_SHORTEST_STARTUP_S = 30.0
_MOST_PENDING = 512  # analysed in about half a millisecond, so training is not held up
_PATIENCE_S = 600.0  # a GPU is rightly idle while a job loads its data and compiles
_ALL_LIVE: tuple[Live, ...] = ("at_once", "once_settled")


class LiveAnalysis(Sink):
    """The sink that publishes each finding when it becomes evident, and sums up at the end."""

    uses_event_loop = False

    def __init__(self, publish: Callable[[FindingEvent], object]) -> None:
        self._publish = publish
        self._lock = threading.Lock()
        self._run = Run(dir=Path())
        self._folder = Folder(live=True)
        self._pending: list[Event] = []
        self._published: set[str] = set()
        self._next_judgement: float | None = None

    def open(self, run: Run) -> None:
        self._run = run
        self._folder.rank = run.rank

    def write(self, events: Sequence[Event]) -> None:
        if not events:
            return
        with self._lock:
            rows = [event for event in events if isinstance(event, MetricsEvent)]
            self._pending += [event for event in events if not isinstance(event, MetricsEvent)]
            now = events[-1].time
            if self._next_judgement is None:
                self._next_judgement = now + _JUDGE_EVERY_S
            if rows and self._turned_non_finite(rows):
                self._next_judgement = now
            if now < self._next_judgement:
                if len(self._pending) >= _MOST_PENDING:
                    self._catch_up()
                return
            self._next_judgement = now + _JUDGE_EVERY_S
            run = self._summed_up()
            history = run.history
            young = sum(process.wall_s for process in history.processes) < _PATIENCE_S
            settled = not young or run.pace.seconds >= IDLE_S
            findings = derived_findings(run, _ALL_LIVE if settled else ("at_once",))
            fresh = self._unpublished(history, findings)
        for event in fresh:
            self._publish(event)

    def conclude(self) -> str:
        """Publishes the remaining findings, and returns the lines to print."""
        with self._lock:
            run = self._summed_up()
            findings = derived_findings(run, _ALL_LIVE)
            fresh = self._unpublished(run.history, findings)
            lines = self._summary(run, findings) if run.history.judged else []
        for event in fresh:
            self._publish(event)
        return "\n".join(map(one_line, lines))

    def _turned_non_finite(self, rows: Sequence[Event]) -> bool:
        """Takes rows in at once, since they can be large, and a NaN should not wait."""

        def lapses() -> int:
            return sum(len(each.metrics.non_finite) for each in self._folder.processes.values())

        before = lapses()
        self._folder.extend(rows)
        return lapses() > before

    def _catch_up(self) -> None:
        events, self._pending = self._pending, []
        self._folder.extend(events)

    def _summed_up(self) -> RunSummary:
        self._catch_up()
        run = RunSummary(History(self._run.dir, [self._folder]))
        run.pace.world_size = max(run.pace.world_size, self._run.world_size)
        return run

    def _unpublished(self, history: History, findings: Sequence[Finding]) -> list[FindingEvent]:
        fresh = [finding for finding in findings if finding.code not in self._published]
        self._published.update(finding.code for finding in fresh)
        return [
            FindingEvent(
                rank=self._run.rank,
                attempt=self._run.attempt,
                step=history.main[0].last_step,
                code=finding.code,
                severity=finding.severity,
                message=finding.message,
                action=finding.action,
                evidence=finding.evidence,
            )
            for finding in fresh
        ]

    def _summary(self, run: RunSummary, findings: Sequence[Finding]) -> list[str]:
        history, pace, judgement = run.history, run.pace, judge(run)
        speed = pace_line(pace.samples_per_s, pace.step_time())
        command = f"trainvitals report {shlex.quote(str(self._run.root))}"
        if pace.world_size > 1:
            lines = [f"Rank {self._run.rank} of {pace.world_size}: {speed}"] if speed else []
            if lines and pace.all.shown_wait_frac is not None:
                lines[0] += f"; data wait {percent(pace.all.shown_wait_frac)}"
            # Another rank may be the cause, or fare worse, so advice on the loader has to wait.
            findings = [finding for finding in findings if finding.code != "starved"]
            last = f"For the verdict on all ranks: {command}"
        else:
            lines = [f"{VERDICT_NAMES[judgement.verdict]}. {judgement.summary}"]
            lines += [judgement.advice] if judgement.advice and pace.enough else []
            lines += [cost_line(cost) for cost in all_costs(run) if _worth_a_line(cost)]
            lines += [speed] if speed else []
            if forecast := tightest_forecast(history.main):
                lines.append(forecast_line(forecast))
            findings = [finding for finding in findings if finding.message != judgement.summary]
            last = f"Full report: {command}"
        return [*lines, *(f"{found.message} {found.action}" for found in findings), last]


def _worth_a_line(cost: Cost) -> bool:
    brief = cost.cause == "startup" and cost.seconds < _SHORTEST_STARTUP_S
    return cost.frac >= _SMALLEST_COST_FRAC and not brief
