from hypothesis import given
from hypothesis import strategies as st
from samples import ENVIRONMENT, passed

from kernelkiln.records import JUDGE_VERSION, Attempt, Sanitized
from kernelkiln.runs import ranking

CLEAN = Sanitized(state="passed", detail="")


def attempt(number, time_us, origin="model", **fields):
    verdict = passed(time_us, environment=ENVIRONMENT.model_copy(update={"judge": JUDGE_VERSION}))
    return Attempt(id=number, task="t", origin=origin, verdict=verdict.model_copy(update=fields))


def settle(first_times, true_times):
    """Confirms as a run does, with each second measurement exact."""
    attempts = [attempt(number, time) for number, time in enumerate(first_times)]
    while finalists := ranking.finalists(attempts):
        number = ranking.last_confirmation(attempts) + 1
        assert number <= len(attempts) and len(finalists) <= ranking.MAX_FINALISTS
        for found in finalists:
            attempts[found.id] = attempt(found.id, true_times[found.id], confirmed_in=number, sanitizer=CLEAN)
    return ranking.winner(attempts).id


@given(st.lists(st.tuples(st.floats(50, 200), st.floats(0.3, 1)), min_size=1, max_size=9))
def test_a_lucky_first_measurement_wins_nothing(kernels):
    true_times = [time for time, _ in kernels]
    chosen = settle([time * luck for time, luck in kernels], true_times)
    assert true_times[chosen] <= 1.03 * min(true_times)


@given(st.lists(st.tuples(st.floats(-0.004, 0.004), st.floats(-0.004, 0.004)), min_size=1, max_size=9))
def test_a_kernel_never_loses_to_its_own_copies(noise):
    first, second = ([100 * (1 + pair[side]) for pair in noise] for side in (0, 1))
    assert settle(first, second) == 0


def test_a_tie_goes_to_a_seed():
    tied = [attempt(1, 100, confirmed_in=1), attempt(2, 100.3, "seed", confirmed_in=1)]
    assert ranking.confirmed_leader(tied).id == 2


def test_there_is_no_winner_before_the_confirmation_and_the_sanitizer():
    assert ranking.winner([attempt(1, 5)]) is None
    assert ranking.winner([attempt(1, 5, confirmed_in=1)]) is None
    assert ranking.winner([attempt(1, 5, confirmed_in=1, sanitizer=CLEAN), attempt(2, 1)]).id == 1


def test_a_winner_stands_until_its_successor_is_sanitized():
    attempts = [attempt(1, 5, confirmed_in=2, sanitizer=CLEAN), attempt(2, 1, confirmed_in=2)]
    assert ranking.winner(attempts).id == 1 and not ranking.is_settled(attempts)


def test_one_that_lost_to_a_kernel_that_was_then_refused_challenges_again():
    attempts = [attempt(1, 55, confirmed_in=1), attempt(3, 80, confirmed_in=2)]
    assert [found.id for found in ranking.finalists(attempts)] == [3, 1]


def at_shapes(number, *times_us, **fields):
    return attempt(number, 1, results=tuple(passed(time_us).results[0] for time_us in times_us), **fields)


def test_a_kernel_that_clearly_leads_at_one_shape_is_verified_beside_the_winner():
    winner = at_shapes(1, 100, 20, 2, confirmed_in=1, sanitizer=CLEAN)
    close, slower_at_two = at_shapes(2, 98, 30, 1.85), at_shapes(3, 300, 15, 2)
    assert ranking.specialists([winner, close, slower_at_two, at_shapes(4, 300, 17, 2)]) == [slower_at_two]
    verified = at_shapes(3, 300, 15, 2, confirmed_in=1, sanitizer=CLEAN)
    assert not ranking.specialists([winner, close, verified, at_shapes(4, 300, 14.9, 2)])
    assert [found.id for found in ranking.by_shape(winner, [close, verified])] == [1, 3, 1]
