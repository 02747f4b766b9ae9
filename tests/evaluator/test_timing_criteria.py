"""Intervals, ties, and what is concluded from samples."""

import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import ENVIRONMENT, passed

from kernelkiln.evaluator import Fault
from kernelkiln.evaluator.timing import criteria
from kernelkiln.evaluator.timing.criteria import WallTime
from kernelkiln.numerics.trace import Sample
from kernelkiln.records import JUDGE_VERSION, Timing
from kernelkiln.records.measurements import median_interval, reported_interval

TIMES = st.lists(st.floats(0.5, 1e6), min_size=2, max_size=150)


def samples(*times, **fields):
    return [Sample(time_us=time, **fields) for time in times]


@given(TIMES)
def test_an_interval_holds_its_median_and_never_beats_itself(times):
    interval = reported_interval(times)
    assert 0 < interval.low < statistics.median(times) < interval.high
    assert not interval.beats(reported_interval(times[::-1]))


@given(TIMES, TIMES)
def test_of_two_at_most_one_wins(first, second):
    a, b = reported_interval(first), reported_interval(second)
    assert not (a.beats(b) and b.beats(a))
    assert not a.beats(b) or statistics.median(first) < statistics.median(second)


@pytest.mark.parametrize(("count", "ranks"), [(6, (1, 6)), (15, (4, 12)), (30, (10, 21)), (100, (40, 61))])
def test_the_interval_is_the_sign_tests(count, ranks):
    assert median_interval([100.0 * rank for rank in range(1, count + 1)]) == (100 * ranks[0], 100 * ranks[1])


def test_copies_tie_and_a_real_gain_shows():
    rng = random.Random(0)

    def measure(true_us):
        return reported_interval([true_us * rng.lognormvariate(0, 0.01) for _ in range(30)])

    assert not any(measure(100).beats(measure(100)) for _ in range(2000))
    assert all(measure(96).beats(measure(100)) for _ in range(2000))


def test_one_lucky_sample_moves_nothing():
    assert reported_interval([100.0] * 14 + [1.0]) == reported_interval([100.0] * 15)


def test_sampling_stops_when_the_interval_is_tight():
    assert criteria.is_tight(samples(*[100, 100.2, 99.8] * 5))
    assert criteria.is_tight(samples(*[1.728, 1.76, 1.792] * 5)), "one tick of the clock"
    assert not criteria.is_tight(samples(*[100, 102, 98] * 5))


@given(st.floats(30, 1e5), st.floats(1, 1.3), st.floats(4, 100))
def test_the_wall_clock_allows_an_honest_time_and_not_a_divided_one(true_us, slowdown, divisor):
    wall = WallTime(true_us * slowdown, waiting_share=0.5)
    assert criteria.agrees_with_wall(samples(true_us), wall)
    assert not criteria.agrees_with_wall(samples(true_us / divisor), wall)
    assert criteria.agrees_with_wall(samples(true_us / divisor), wall._replace(waiting_share=0.01)), "a slow host"


@pytest.mark.parametrize(
    ("rule", "fine", "faulty", "phrase"),
    [
        (criteria.check_own_kernels_ran, {"own_share": 0.01}, {"own_share": 0}, "no kernel of its own"),
        (criteria.check_streams_joined, {"joined": True}, {"joined": False}, "another stream"),
    ],
)
def test_rules_on_samples_go_by_most_calls(rule, fine, faulty, phrase):
    rule(samples(1, 1, **fine) + samples(1, **faulty))
    with pytest.raises(Fault, match=phrase):
        rule(samples(1, **fine) + samples(1, 1, **faulty))


@pytest.mark.parametrize(
    ("time_us", "wall_us", "marks"),
    [(5, 5, []), (5, 50, ["slower in wall time"]), (9.98, 50, ["ties PyTorch"]), (20, 50, [])],
)
def test_marks_against_the_fastest_baseline(time_us, wall_us, marks):
    verdict = passed(time_us, environment=ENVIRONMENT.model_copy(update={"judge": JUDGE_VERSION}))
    own, theirs = Timing(samples_us=[time_us] * 9, wall_us=wall_us), Timing(samples_us=[10] * 9, wall_us=90)
    result = verdict.results[0].model_copy(
        update={"timing": own, "fastest_baseline": theirs, "least_baseline_wall_us": 20}
    )
    assert verdict.model_copy(update={"results": (result,)}).marks == marks
