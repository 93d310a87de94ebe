"""One process's logged values, added up."""

from collections import defaultdict
from collections.abc import Sequence

from trainvitals.pipeline.events import MetricsEvent, Scalar
from trainvitals.report.aggregate.series import Series

_MOST_METRICS = 200
_LARGEST_METRIC = 1e290  # so that sums stay finite


class MetricReadings:
    """The last value of the first names seen and, given a resolution, their history by step."""

    def __init__(self, resolution: int | None) -> None:
        self.last: dict[str, Scalar] = {}
        self.series: dict[str, Series] = {}
        self.last_step: int | None = None
        self._resolution = resolution
        self._rows = 0

    def extend(self, rows: Sequence[MetricsEvent]) -> None:
        for row in rows:
            self.last.update(row.values)
        if len(self.last) > _MOST_METRICS:
            self.last = dict(list(self.last.items())[:_MOST_METRICS])
        if rows[-1].step is not None:
            self.last_step = rows[-1].step
        if self._resolution is not None:
            self._chart(rows, self._resolution)

    def _chart(self, rows: Sequence[MetricsEvent], resolution: int) -> None:
        steps: defaultdict[str, list[float]] = defaultdict(list)
        values: defaultdict[str, list[float]] = defaultdict(list)
        for ordinal, row in enumerate(rows, self._rows):
            for name, value in row.values.items():
                if (
                    name in self.last
                    and not isinstance(value, str)
                    and abs(value) < _LARGEST_METRIC
                ):
                    steps[name].append(ordinal if row.step is None else row.step)
                    values[name].append(value)
        self._rows += len(rows)
        for name in steps:
            self.series.setdefault(name, Series(resolution)).extend(steps[name], values[name])
