"""Under `--prefer memory`, peak memory decides first, and time decides among peaks that tie."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from staged_runs import SANITIZED, with_peaks

from kernelkiln.pipeline.search.tree import champion
from kernelkiln.records import Attempt, is_leaner
from kernelkiln.runs import ranking
from kernelkiln.runs.attempt_summary import AttemptSummary
from kernelkiln.runs.leaderboard import TaskLeaderboard

MIB = 2**20
VERIFIED = {"confirmed_in": 1, "sanitizer": SANITIZED}


def attempt(number, *shapes, prefer="memory", **fields):
    return Attempt(id=number, task="t", origin="model", prefer=prefer, verdict=with_peaks(*shapes, **fields))


def settle(kernels, attempts, prefer):
    """Confirms as a run does, going on from `attempts` under this preference."""
    attempts = [found.model_copy(update={"prefer": prefer}) for found in attempts]
    while finalists := ranking.finalists(attempts):
        number = ranking.last_confirmation(attempts) + 1
        assert number <= 2 * len(attempts)
        for found in finalists:
            fields = VERIFIED | {"confirmed_in": number}
            attempts[found.id] = attempt(found.id, kernels[found.id], prefer=prefer, **fields)
    return attempts


@pytest.mark.parametrize(
    ("lean", "other", "expected"),
    [(100 * MIB, 105 * MIB, False), (100 * MIB, 105 * MIB + 1, True), (0, MIB, False), (0, MIB + 1, True)],
)
def test_peaks_tie_within_a_share_or_a_mebibyte(lean, other, expected):
    assert is_leaner(lean, other) == expected and not is_leaner(other, lean)


@given(st.lists(st.tuples(st.integers(10, 40), st.integers(95, 130)), min_size=1, max_size=9), st.booleans())
def test_the_fastest_of_the_leanest_wins_whatever_was_preferred_before(kernels, after_speed):
    attempts = [attempt(number, kernel) for number, kernel in enumerate(kernels)]
    attempts = settle(kernels, settle(kernels, attempts, "speed") if after_speed else attempts, "memory")
    lean = [kernel for kernel in kernels if kernel[1] <= 1.05 * min(mib for _, mib in kernels)]
    for best in (ranking.winner(attempts), champion(map(AttemptSummary.of, attempts))):
        assert kernels[best.id] in lean and kernels[best.id][0] == min(lean)[0]
    assert kernels[ranking.winner(settle(kernels, attempts, "speed")).id][0] == min(kernels)[0]


def test_equal_times_share_a_rank_only_if_the_peaks_tie_too():
    attempts = [attempt(1, (10, 100), **VERIFIED), attempt(2, (10, 104)), attempt(3, (10, 200)), attempt(4, (5, None))]
    board = TaskLeaderboard("t", None, None, {found.id: AttemptSummary.of(found) for found in attempts})
    assert (board.ranks, list(board.tied), board.challengers) == ({1: 1, 2: 1, 3: 3, 4: 4}, [2], {})
    leaner = AttemptSummary.of(attempt(5, (90, 50)))
    assert list(TaskLeaderboard("t", None, None, {**board.entries, 5: leaner}).challengers) == [5]


def test_a_specialist_is_leaner_at_its_shape_or_as_lean_and_faster():
    winner = attempt(1, (10, 100), (10, 50), (10, 20), **VERIFIED)
    leaner_at_one, faster_at_all = attempt(2, (10, 200), (30, 25), (10, 20)), attempt(3, (5, 150), (5, 60), (5, 21))
    assert [found.id for found in ranking.by_shape(winner, [leaner_at_one, faster_at_all])] == [1, 2, 3]
    assert ranking.specialists([winner, leaner_at_one, faster_at_all]) == [leaner_at_one, faster_at_all]


@pytest.mark.parametrize(
    ("kernel", "prefer", "loss"),
    [
        ((40, 50), "memory", None),
        ((40, 50), "speed", "is slower than PyTorch (0.250x)"),
        ((15, 100), "memory", None),  # it beats eager, and the faster baseline needs four times the memory
        ((40, 100), "memory", "is slower than PyTorch (0.500x) and saves no memory"),
        ((1, 200), "memory", "needs more memory than PyTorch (200 MiB against 100 MiB)"),
        ((1, 200), "speed", None),
        ((40, None), "memory", "is slower than PyTorch (0.250x)"),
    ],
)
def test_what_counts_as_losing_to_pytorch_follows_the_preference(kernel, prefer, loss):
    assert ranking.loss_to_pytorch(attempt(1, kernel, prefer=prefer)) == loss
