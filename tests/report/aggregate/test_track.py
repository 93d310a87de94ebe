from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainvitals.pipeline.events import MetricsEvent
from trainvitals.report.aggregate.track import Track

READINGS = st.tuples(st.floats(0, 5), st.none() | st.floats(-1e9, 1e9))


@given(st.lists(READINGS, min_size=1, max_size=200), st.integers(1, 30), st.integers(1, 50))
def test_however_readings_arrive_the_sum_and_the_extremes_are_kept(readings, most, chunk):
    gaps, values = map(list, zip(*readings, strict=True))
    times = list(accumulate(gaps))
    events = [MetricsEvent(step=step, values={}) for step in range(len(values))]
    track = Track(most, times[-1])
    for at in range(0, len(values), chunk):
        track.extend((0, 0), *(each[at : at + chunk] for each in (times, values, events)))
    cells, present = track.cells(), [value for value in values if value is not None]
    assert len(cells) <= most + 1 and sum(cell.weight for cell in cells) == len(present)
    assert sum(cell.total for cell in cells) == pytest.approx(sum(present), abs=1e-3)
    kept = [reading for cell in cells for reading in (cell.low, cell.high)]
    assert all((values[r.step], times[r.step]) == (r.value, r.time) for r in kept)
    assert not present or {min(present), max(present)} <= {reading.value for reading in kept}
