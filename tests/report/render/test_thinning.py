import random

import msgspec
import pytest

from trainvitals.report.render.page.drawing import Chart, Drawing, Line
from trainvitals.report.render.page.thinning import thin


@pytest.mark.parametrize("most_bytes", [30_000, 5000, 0])
def test_a_drawing_that_is_too_large_loses_detail_but_not_its_mean_or_extremes(most_bytes):
    rng = random.Random(0)
    points = [[step / 10, round(rng.random(), 4), 1, step] for step in range(2001)]
    points[700][1] = 9.0
    points[30] += [2.95, -3.0, 29, 3.0, 1.0, 30]
    mean = sum(point[1] for point in points) / len(points)
    line = Line(label="loss", strokes=[points])
    drawing = Drawing(charts=[Chart(id="loss", title="loss", unit="", lines=[line])])
    thin(drawing, most_bytes)
    [kept] = line.strokes
    assert len(msgspec.json.encode(drawing)) <= most_bytes or len(kept) <= 4
    assert sum(point[1] * point[2] for point in kept) / 2001 == pytest.approx(mean, rel=1e-4)
    assert [2.95, -3.0, 29] in [point[4:7] for point in kept]
    assert [70.0, 9.0, 700] in [point[7:] for point in kept]
