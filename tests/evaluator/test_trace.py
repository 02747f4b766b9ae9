import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelkiln.evaluator import Refusal
from kernelkiln.evaluator.timing.trace import CLOSE, FLUSH, SPIN, Activity, device_times_us


def call(at, *work):
    markers = [Activity(at, at + 5, FLUSH), Activity(at + 10, at + 90, SPIN), Activity(at + 9000, at + 9001, CLOSE)]
    return markers + [Activity(at + start, at + start + length, "work") for start, length in work]


@given(st.lists(st.lists(st.tuples(st.integers(11, 4000), st.integers(1, 4000)), min_size=1), max_size=5), st.data())
def test_a_call_lasts_from_its_first_start_to_its_last_end(calls, data):
    activities = [found for number, work in enumerate(calls) for found in call(number * 10_000, *work)]
    activities += [Activity(number * 10_000 + 9500, number * 10_000 + 9900, "copy out") for number in range(5)]
    expected = [(max(map(sum, work)) - min(work)[0]) / 1000 for work in calls]
    assert device_times_us(data.draw(st.permutations(activities))) == expected


@pytest.mark.parametrize("dropped", [FLUSH, CLOSE])
def test_a_call_that_lost_a_marker_gives_no_time(dropped):
    damaged = [found for found in call(0, (100, 50)) if found.name != dropped]
    assert device_times_us(damaged + call(10_000, (100, 2000))) == [2.0]


def test_work_cannot_hide_under_the_spins_name():
    with pytest.raises(Refusal, match="the stopwatch's"):
        device_times_us([*call(0, (100, 5)), Activity(200, 5000, SPIN)])
