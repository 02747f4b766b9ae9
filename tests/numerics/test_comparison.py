import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelkiln.numerics import batching, comparison
from kernelkiln.numerics.comparison import describe_mismatch, largest_error, rounding_error
from kernelkiln.numerics.tolerance import ErrorLimit
from kernelkiln.records import Tolerance

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def normal(seed, count=500):
    return torch.randn(count, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@given(st.integers(0, 99), st.sampled_from(DTYPES))
def test_rounding_to_the_outputs_type_passes(seed, dtype):
    assert largest_error(normal(seed).to(dtype), normal(seed)) < ErrorLimit(dtype).minimum


@given(st.integers(0, 99), st.integers(-20, 20))
def test_neither_zeros_nor_half_precision_pass_at_any_scale(seed, exponent):
    exact, limit = normal(seed) * 2.0**exponent, ErrorLimit(torch.float32).minimum
    assert largest_error(torch.zeros(500), exact) > 0.5
    assert largest_error(normal(seed).half().float() * 2.0**exponent, exact) > limit


@given(st.integers(0, 499), st.integers(7, 600))
def test_one_wrong_value_is_found_whatever_the_chunks(place, chunk):
    exact = normal(0)
    output = exact.float()
    output[place] += 0.01
    whole = largest_error(output, exact)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batching, "CHUNK_ELEMENTS", chunk)
        assert largest_error(output, exact) == pytest.approx(whole)
        assert f"1 of 500 values, from index [{place}] to [{place}]" in describe_mismatch(output, exact, 5e-5)


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from(DTYPES), st.booleans()), max_size=9), st.integers(1, 9))
def test_results_have_the_same_errors_together_as_alone(kinds, chunk):
    results = []
    for seed, (size, dtype, is_written) in enumerate(kinds):
        exact = normal(seed, size) / (seed % 3)
        results.append(comparison.Result(exact.to(dtype), exact, before=exact * (exact > 0) if is_written else None))
    alone = [largest_error(y, r, comparison.root_mean_square(r, before)) for y, r, _, before in results]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batching, "CHUNK_ELEMENTS", chunk)
        assert comparison.largest_errors(results) == pytest.approx(alone)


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
    assert ErrorLimit(torch.float32).limit(0, 0) == 5e-5
    assert ErrorLimit(torch.float32).limit(1e-4, 0) == pytest.approx(4e-4)
    assert ErrorLimit(torch.bfloat16).limit(1e-2, 0) == pytest.approx(2e-2)
    assert ErrorLimit(torch.float32).limit(0, math.inf) == pytest.approx(0.032)
    assert ErrorLimit(torch.int64).limit(1, 1) == 0


@given(st.integers(0, 99), st.integers(2, 12))
def test_any_order_of_summation_passes(seed, exponent):
    terms = normal(seed, 50 * 2**exponent).float().reshape(50, -1)
    serial = torch.from_numpy(terms.numpy().cumsum(1))[:, -1]
    assert largest_error(serial, terms.double().sum(1)) < ErrorLimit(torch.float32).minimum


@given(st.integers(0, 99), st.booleans())
def test_tf32_matmuls_pass_only_where_allowed_and_bfloat16_ones_never(seed, allowed):
    a, b = (normal(seed + more, 128 * 128).float().reshape(128, 128) for more in (0, 100))
    exact, limit = a.double() @ b.double(), ErrorLimit(torch.float32, tf32=allowed).minimum
    a_cut, b_cut = ((factor.view(torch.int32) & -(2**13)).view(torch.float32) for factor in (a, b))
    assert (largest_error(a_cut @ b_cut, exact) <= limit) == allowed
    assert largest_error(a.bfloat16().float() @ b.bfloat16().float(), exact) > limit


@given(st.floats(1e-6, 0.1), st.floats(1e-6, 0.1), st.integers(0, 99), st.floats(0, 2))
def test_a_users_tolerance_is_that_of_allclose(rtol, atol, seed, share):
    exact, allowance = normal(seed), ErrorLimit(torch.float64, chosen=Tolerance(rtol=rtol, atol=atol))
    output = exact + share * (atol + rtol * exact.abs())
    if abs(share - 1) > 1e-6:
        passes = largest_error(output, exact, allowance.fixed_scale) <= allowance.limit(1, 1)
        assert passes == torch.allclose(output, exact, rtol, atol)


@given(st.sampled_from(DTYPES), st.booleans(), st.floats(0, 10), st.floats(0, 10), st.floats(0, 1))
def test_a_worse_reference_never_tightens_the_limit_and_zeros_never_pass(dtype, tf32, error, condition, more):
    allowance = ErrorLimit(dtype, tf32)
    assert (
        allowance.minimum <= allowance.limit(error, condition) <= allowance.limit(error + more, condition + more) < 0.5
    )


def test_a_few_jumps_are_not_taken_for_the_references_rounding():
    exact = normal(0, 5000)
    output = exact.float()
    output[:2] += 5
    assert rounding_error(output, exact) < 1e-7
    output[:9] += 5
    assert rounding_error(output, exact) > 1


@given(st.lists(st.tuples(st.floats(width=32), st.floats()), min_size=1, max_size=6), st.floats(0, 10))
def test_the_quick_comparison_agrees_with_the_full_one_on_any_values(pairs, scale):
    output, exact = torch.tensor(pairs, dtype=torch.float64).T
    assert largest_error(output.float(), exact, scale) == float(
        comparison.errors_of(output.float(), exact, scale).max()
    )
