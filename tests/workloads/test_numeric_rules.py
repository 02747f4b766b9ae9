"""The arithmetic of patterns, idle gaps, budgets and the accuracy check."""

import math

import pytest
import sympy
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._sympy.functions import FloorDiv, Mod

from kernelkiln.exporter.export_runtime.region_patterns import formula_value, matched_sizes
from kernelkiln.numerics.trace import covered_ns
from kernelkiln.workloads.concurrency import GB, MAX_COPIES, copies_that_fit
from kernelkiln.workloads.judging.accuracy import error_of, why_too_far
from kernelkiln.workloads.judging.model_judge import likely_trials
from kernelkiln.workloads.judging.swap_offers import SwapOffer
from kernelkiln.workloads.regions.formulas import _written

A, B = sympy.symbols("a b", integer=True, positive=True)
SIZES = st.recursive(
    st.sampled_from([A, B]),
    lambda inner: st.one_of(
        st.builds(lambda x, y, k: x + y * k, inner, inner, st.integers(1, 5)),
        st.builds(lambda x, y: x * y, inner, inner),
        st.builds(FloorDiv, inner, st.integers(2, 7)),
        st.builds(Mod, inner, st.integers(2, 7).map(sympy.Integer)),
    ),
    max_leaves=5,
)


@given(SIZES, SIZES, st.integers(1, 99), st.integers(1, 99))
def test_a_written_formula_has_the_value_of_its_expression(first, second, a, b):
    expression = sympy.expand(first - 2 * second)
    assert formula_value(_written(expression), {"a": a, "b": b}) == expression.subs({A: a, B: b})


@pytest.mark.parametrize("text", ["__import__('os')", "a ** 9", "c", "a.real", "", "1.5", "a +"])
def test_a_formula_is_only_arithmetic(text):
    with pytest.raises(ValueError, match="is not arithmetic"):
        formula_value(text, {"a": 2})


@pytest.mark.parametrize(
    ("integers", "sizes"),
    [([3, 8, 24], {"rows": 3}), ([1, 8, None], {"rows": 1}), ([3, 8, 25], None), ([3, 9, 24], None), ([3, 8], None)],
)
def test_every_integer_must_follow_its_formula(integers, sizes):
    assert matched_sizes({"rows": 0}, ["rows", "8", "8 * rows"], integers) == sizes


SPANS = st.tuples(st.integers(0, 40), st.integers(0, 15)).map(lambda own: (own[0], sum(own)))


@given(st.lists(SPANS, max_size=8), SPANS)
def test_busy_time_counts_each_moment_once(activities, within):
    assert covered_ns(activities, *within) == sum(any(a <= at < b for a, b in activities) for at in range(*within))


@given(st.integers(0, 2**16), st.sampled_from([torch.bfloat16, torch.float16, torch.float32]), st.integers(1, 300))
def test_one_rounding_passes_and_many_do_not(seed, dtype, count):
    expected = torch.rand(count, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) + 1
    own = error_of(expected.to(dtype), expected)
    assert why_too_far("y", expected.to(dtype), expected, 0) is None
    assert "relative error" in why_too_far("y", (expected * (1 + 8 * torch.finfo(dtype).eps)).to(dtype), expected, own)


def test_one_wrong_row_of_a_large_cache_is_not_hidden_by_the_rest():
    expected = torch.randn(4096, 64).bfloat16().float()
    found = expected.bfloat16().clone()
    found[7] *= 1.1
    assert "relative error" in why_too_far("keys", found, expected, 0.01)


def test_masks_agree_across_dtypes_and_a_new_nan_does_not_pass():
    def mask(dtype):
        return torch.tensor([0, torch.finfo(dtype).min], dtype=dtype)

    assert why_too_far("mask", mask(torch.bfloat16), mask(torch.float32), 0) is None
    assert "not finite" in why_too_far("y", torch.tensor([1, math.nan]), torch.ones(2), 100)
    assert "differs in 1 values" in why_too_far("length", torch.tensor([5]), torch.tensor([4]), 0)


@given(st.integers(0, 100 * GB), st.integers(0, 200 * GB), st.integers(0, 500 * GB))
def test_copies_that_compile_together_leave_room_for_twice_their_eager_memory(eager, free_gpu, free_host):
    copies = copies_that_fit(eager, free_gpu, free_host)
    assert copies == 1 or (copies * 2 * eager < free_gpu and copies * 8 * GB <= free_host and copies <= MAX_COPIES)


def test_a_swap_is_expected_to_stay_unless_it_overlaps_an_earlier_one():
    overlaps = {"layer": ("mlp",), "mlp": ("layer",), "head": (), "embedding": ()}
    layer, *coming = (SwapOffer(name, 1, name, 1, 1, others) for name, others in overlaps.items())
    trials = [[offer.region for offer in trial] for trial in likely_trials((layer,), coming)]
    assert trials == [["layer", "mlp"], ["layer", "head"], ["layer", "head", "embedding"]]
