"""Keeps a page small however many lines it has, by merging neighbouring points."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import msgspec

from trainvitals.report.render.page.drawing import Chart, Drawing, Point, short

_MOST_BYTES = 4_500_000  # of the drawing, so that the whole page is under 5 MB
_FEWEST_POINTS = 4  # of a stroke


def thin(drawing: Drawing, most_bytes: int = _MOST_BYTES) -> None:
    """Halves the points of the largest chart, again and again, until the drawing fits."""
    excess = _size(drawing) - most_bytes
    sizes = dict(enumerate(map(_size, drawing.charts))) if excess > 0 else {}
    while excess > 0 and sizes:
        largest = max(sizes, key=sizes.__getitem__)
        chart, before = drawing.charts[largest], sizes.pop(largest)
        if any(len(stroke) > _FEWEST_POINTS for line in chart.lines for stroke in line.strokes):
            _halve(chart)
            sizes[largest] = _size(chart)
            excess -= before - sizes[largest]


def _size(part: object) -> int:
    return len(msgspec.json.encode(part))


def _halve(chart: Chart) -> None:
    extremes = chart.style == "line"  # the others draw only means
    for line in chart.lines:
        line.strokes = [
            [_merged(stroke[at : at + 2], extremes) for at in range(0, len(stroke), 2)]
            if len(stroke) > _FEWEST_POINTS
            else stroke
            for stroke in line.strokes
        ]


def _merged(points: Sequence[list[Any]], extremes: bool) -> Point:
    weight = sum(point[2] for point in points)
    mean = sum(point[1] * point[2] for point in points) / weight
    merged: Point = [points[-1][0], short(mean), short(weight), points[-1][3]]
    if extremes:
        readings = [p[at : at + 3] or [p[0], p[1], p[3]] for p in points for at in (4, 7)]
        merged += min(readings, key=itemgetter(1)) + max(readings, key=itemgetter(1))
    return merged
