import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from kernelkiln.numerics.trace import CLOSE, FLUSH, JOIN, MARKERS, SPIN, Activity, Sample, TamperedTrace, read_samples


def call(at, *work, joins_at=8500):
    markers = {FLUSH: (0, 5), SPIN: (10, 90), JOIN: (joins_at, joins_at + 1), CLOSE: (9000, 9001)}
    found = [Activity(at + start, at + end, name) for name, (start, end) in markers.items()]
    return found + [Activity(at + start, at + start + length, "work") for start, length in work]


def times(activities, calls):
    return [sample.time_us for sample in read_samples(activities, calls, {"work"})]


@given(st.lists(st.lists(st.tuples(st.integers(11, 4000), st.integers(1, 4000)), min_size=1), max_size=5), st.data())
def test_a_call_lasts_from_its_first_start_to_its_last_end(calls, data):
    activities = [found for number, work in enumerate(calls) for found in call(number * 10_000, *work)]
    activities += [Activity(number * 10_000 + 9500, number * 10_000 + 9900, "copy out") for number in range(5)]
    expected = [(max(map(sum, work)) - min(work)[0]) / 1000 for work in calls]
    assert times(data.draw(st.permutations(activities)), len(calls)) == expected


@pytest.mark.parametrize("dropped", [FLUSH, CLOSE])
def test_a_call_that_lost_a_marker_gives_no_time(dropped):
    damaged = [found for found in call(0, (100, 50)) if found.name != dropped]
    assert times(damaged + call(10_000, (100, 2000)), 2) == [2.0]


@pytest.mark.parametrize("marker", MARKERS)
def test_work_cannot_hide_under_a_markers_name(marker):
    with pytest.raises(TamperedTrace, match="the timer's"):
        times([*call(0, (100, 5)), Activity(200, 5000, marker)], 1)


def test_work_cannot_hide_between_calls():
    with pytest.raises(TamperedTrace, match="between calls"):
        times(call(0, (100, 5), (9500, 100)), 1)


def test_a_sample_knows_its_own_share_and_whether_the_caller_waited():
    (sample,) = read_samples([*call(0, (100, 1000)), Activity(1100, 4100, "library")], 1, {"work"})
    assert (sample.own_share, sample.activities, sample.joined) == (0.25, 2, True)
    assert not read_samples(call(0, (100, 5000), joins_at=200), 1, {"work"})[0].joined


@pytest.mark.parametrize(
    "fields", [*({"time_us": us} for us in (0, -1, math.inf, math.nan, None)), {"time_us": 1, "x": 1}]
)
def test_a_sample_from_another_process_is_validated(fields):
    with pytest.raises(ValidationError):
        TypeAdapter(list[Sample]).validate_python([fields])
