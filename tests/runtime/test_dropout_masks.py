"""The mask that the judge holds every kernel to has the right rate and is independent, on the host and the device."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import kernel, task_of, with_made_up_baselines

from kernelkiln.runtime import dropout_mask, philox_state
from kernelkiln.runtime.dropout import philox

COUNT = 2**16
states = st.tuples(st.integers(0, 2**62), st.integers(0, 2**62)).map(torch.tensor)


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        (0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (2**32 - 1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox_gives_the_known_answers_of_random123(word, expected):
    words = [torch.tensor(word)] * 4
    assert list(map(int, philox(words, words[:2]))) == expected


def is_near(events, chance):
    return abs(float(events.double().mean()) - chance) < 5 * math.sqrt(chance * (1 - chance) / events.numel())


@given(states, st.floats(0.05, 0.95), st.sampled_from([1, 2, 7, 8, 768, 1024]))
def test_elements_are_dropped_at_the_rate_and_independently(state, p, lag):
    kept = dropout_mask(state, [COUNT], p)
    assert is_near(~kept, p)
    pairs = kept[: COUNT // (2 * lag) * 2 * lag].view(-1, 2, lag)
    others = dropout_mask(state, [COUNT], p, draw=1), dropout_mask(state + torch.tensor([1, 0]), [COUNT], p)
    assert all(is_near(both, (1 - p) ** 2) for both in (pairs.all(1), *(kept & other for other in others)))


def test_a_seed_repeats_its_states_and_each_call_has_its_own():
    with torch.random.fork_rng([]):
        runs = [[torch.manual_seed(7), philox_state("cpu").tolist(), philox_state("cpu").tolist()][1:] for _ in "ab"]
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


CUDA = """#include <kernelkiln_dropout.h>
__global__ void drop(const float* x, float* y, const int64_t* state, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) y[i] = x[i] * kiln::Dropout(state, 0.1f).keep(i) * kiln::Dropout(state, 0.3f, DRAW).keep(i) / 0.63f;
}
"""
LAUNCHER = """from kernelkiln.runtime import philox_state
y = torch.empty_like(x)
kernels.launch("drop", x, y, philox_state(), x.numel(), grid=x.numel() // 128 + 1, block=128)
return y"""


@pytest.mark.parametrize(
    "machine", ["without_gpu", pytest.param("on_gpu", marks=[pytest.mark.gpu, pytest.mark.essential])]
)
@pytest.mark.parametrize("draw", [1, 0])
@pytest.mark.slow
def test_the_header_draws_the_references_masks(request, machine, draw):
    evaluator = request.getfixturevalue(machine)
    task = task_of("nn.functional.dropout(nn.functional.dropout(x, 0.1), 0.3)", "torch.randn(9, 37)")
    facts = evaluator.inspect(task, with_neighbours=False)
    baselines = with_made_up_baselines(evaluator, facts) if evaluator.environment else None
    verdict = evaluator.evaluate(task, facts, kernel(LAUNCHER, CUDA.replace("DRAW", str(draw))), 60, baselines)
    assert verdict.refused == (draw == 0), verdict.reason
    assert verdict.emulated or verdict.environment
    assert verdict.not_capturable is None
