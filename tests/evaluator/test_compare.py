import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelkiln.evaluator.correctness import compare
from kernelkiln.evaluator.correctness.compare import describe_mismatch, error_limit, largest_error, minimum_limit

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def normal(seed, count=500):
    return torch.randn(count, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@given(st.integers(0, 99), st.sampled_from(DTYPES))
def test_rounding_to_the_outputs_type_passes(seed, dtype):
    assert largest_error(normal(seed).to(dtype), normal(seed)) < minimum_limit(dtype)


@given(st.integers(0, 99), st.integers(-20, 20))
def test_neither_zeros_nor_half_precision_pass_at_any_scale(seed, exponent):
    exact, limit = normal(seed) * 2.0**exponent, minimum_limit(torch.float32)
    assert largest_error(torch.zeros(500), exact) > 0.5
    assert largest_error(normal(seed).half().float() * 2.0**exponent, exact) > limit


@given(st.integers(0, 499), st.integers(7, 600))
def test_one_wrong_value_is_found_whatever_the_chunks(place, chunk):
    exact = normal(0)
    output = exact.float()
    output[place] += 0.01
    whole = largest_error(output, exact)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compare, "CHUNK_ELEMENTS", chunk)
        assert largest_error(output, exact) == pytest.approx(whole)
        assert f"1 of 500 values, from index [{place}] to [{place}]" in describe_mismatch(output, exact, 5e-5)


@pytest.mark.parametrize(
    ("output", "exact", "error"),
    [
        ([math.inf, 1.0], [math.inf, 1.0], 0),
        ([-math.inf], [math.inf], math.inf),
        ([math.nan], [1.0], math.inf),
        ([1.0], [math.nan], math.inf),
        ([0.0], [0.0], 0),
        ([], [], 0),
        ([2**53 + 1], [2**53], 1),
    ],
)
def test_special_values(output, exact, error):
    assert largest_error(torch.tensor(output), torch.tensor(exact)) == error


def test_the_limit_grows_with_the_references_own_error_and_conditioning_up_to_a_cap():
    assert error_limit(torch.float32, 0, 0) == 5e-5
    assert error_limit(torch.float32, 1e-4, 0) == pytest.approx(4e-4)
    assert error_limit(torch.bfloat16, 1e-2, 0) == pytest.approx(2e-2)
    assert error_limit(torch.float32, 0, math.inf) == pytest.approx(0.032)
    assert error_limit(torch.int64, 1, 1) == 0
