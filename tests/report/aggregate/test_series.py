import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainvitals.report.aggregate.series import Series


@given(st.lists(st.lists(st.none() | st.integers(-999, 999), max_size=50)), st.integers(2, 9))
def test_a_series_stays_small_and_keeps_its_extremes_mean_and_order(chunks, resolution):
    series, values, taken = Series(resolution), [], 0
    for chunk in chunks:
        series.extend(range(taken, taken + len(chunk)), chunk)
        taken += len(chunk)
        values += chunk
    known = [value for value in values if value is not None]
    assert len(series.buckets) <= resolution + 1
    assert series.count == len(known)
    assert series.mean() == (pytest.approx(sum(known) / len(known)) if known else None)
    for bucket in series.buckets:
        covered = [value for value in values[bucket.start : bucket.end + 1] if value is not None]
        assert (bucket.low, bucket.high, bucket.count) == (min(covered), max(covered), len(covered))
