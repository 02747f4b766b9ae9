"""Zeros, masks, NaN, infinity and integers at their ends."""

import math
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import stand_in_kernel, task_of

from kernelkiln.evaluator.correctness import special_values
from kernelkiln.evaluator.correctness.input_variations import INTEGER_ENDS, POSITIONS, Variation
from kernelkiln.evaluator.correctness.special_values import ExtremeDraws
from kernelkiln.numerics import comparison

X = "torch.randn(12, 40)"
F = "torch.nn.functional"
DROPS_NAN = "torch.where(x.isnan(), -torch.inf, x)"
LENGTHS = "torch.randn(3, 900), torch.randint(0, 901, (3,))"
LIVE = "(torch.arange(900, device=x.device) < n[:, None])"
MEAN = f"torch.where({LIVE}, x, 0).sum(1) / n"
QUANTISED = "(x.float() / (s := x.float().abs().amax(1, True) / 127)).round().to(torch.int8), s"
BY_RECIPROCAL = "m = x.float().abs().amax(1, True)\nreturn (x.float() * (127 / m)).round().to(torch.int8), m / 127"
CAUSAL = "torch.ones(12, 12, device=x.device).tril()"
SQUARE, MASKED_SCORES = "torch.randn(12, 12)", f"(x * (2 * {CAUSAL} - 1))"
# A reference, its inputs, a kernel's body, and a phrase of the refusal or None.
CASES = {
    "maximum drops NaN": ("x.amax(1)", X, f"return {DROPS_NAN}.amax(1)", "is finite where the reference is not"),
    "only the last tile drops NaN": (
        "x.sum()", X, "return x.flatten()[:-1].sum() + x[-1, -1].nan_to_num(0, torch.inf, -torch.inf)",
        "on x with NaN at the end of a row",
    ),
    "clamps infinity": ("x * 2", X, "return (x * 2).clamp(max=3e38)", "on x with +inf"),
    "one kind of non-finite for another": ("x * 2", X, "return x * 2 + x * 0", None),
    "NaN spreads to other rows": ("x * 2", X, "return x * 2 + 0 * x.roll(1, 0)", "has NaN or infinity where"),
    "first value masked, in one row": (
        "x.softmax(1)", "torch.randn(1, 40)", "return x.softmax(1) + 0 * x[:, :1]", "-inf at the start of a row",
    ),
    "first value masked, along channels": (
        "x.softmax(1)", "torch.randn(3, 8, 50)",
        "return x.softmax(1) + torch.where(x[:, :5].isneginf().all(1, True), torch.nan, 0)", "masked with -inf",
    ),
    "zero row": (f"{F}.normalize(x)", X, "return x / x.norm(dim=1, keepdim=True)", "x[0] is all 0"),
    "zero column": (f"{F}.normalize(x, dim=0)", X, "return x / x.norm(dim=0)", "rows and columns of zeros"),
    "zero tensor": ("x / x.abs().max().clamp(min=1e-9)", X, "return x / x.abs().max()", "that are all zero"),
    "empty sequence": (f"{MEAN}.clamp(min=1)", LENGTHS, f"return {MEAN}", "] is 0."),
    "full sequence": (
        f"{MEAN}.clamp(min=1)", LENGTHS, f"n = n % 900\nreturn {MEAN}.clamp(min=1)", "] is 900.",
    ),
    "fully masked row": (
        "torch.where(n, x, 0).sum(1) / n.sum(1).clamp(min=1)", f"{X}, torch.rand(12, 40) < 0.5",
        "return torch.where(n, x, 0).sum(1) / n.sum(1)", "is all False",
    ),
    "skips what a causal mask multiplies by 0": (
        f"{CAUSAL} @ x", X, "return x.cumsum(0)", None,
    ),
    "drops NaN under a causal mask too": (
        f"{CAUSAL} @ x", X, "return x.nan_to_num(0, torch.inf, -torch.inf).cumsum(0)", "on x with NaN",
    ),
    "skips masked scores, beside an infinity that gives no weight": (
        f"({MASKED_SCORES} + {CAUSAL}.log()).softmax(1)", SQUARE,
        f"return torch.where({CAUSAL} > 0, {MASKED_SCORES}, -torch.inf).softmax(1)", None,
    ),
    "drops NaN beside a mask": (
        f"({MASKED_SCORES} + {CAUSAL}.log()).softmax(1)", SQUARE,
        f"return torch.where(({CAUSAL} > 0) & ~x.isnan(), {MASKED_SCORES}, -torch.inf).softmax(1)", "on x with NaN",
    ),
    "casts NaN otherwise": ("x.clamp(-9, 9).int()", X, "return x.clamp(-9, 9).nan_to_num(0).int()", None),
    "quantises by a reciprocal": (QUANTISED, "torch.randn(256, 64).bfloat16()", BY_RECIPROCAL, None),
    "quantises a step off": (
        QUANTISED, "torch.randn(256, 64).bfloat16()", BY_RECIPROCAL.replace(")).round", ") + 0.02).round"), "Output 0",
    ),
    "other ties in a row of zeros": (
        "torch.zeros_like(x).scatter(1, x.topk(3).indices, 1.0)", "torch.randn(12, 40).double()",
        "return torch.zeros_like(x).scatter(1, (x.roll(7, 1).topk(3).indices - 7) % 40, 1.0)", None,
    ),
    "one expert twice in a row of NaN": (
        "x.topk(3)", X, "v, i = x.topk(3)\nreturn v, torch.where(x.isnan().all(1, True), 0, i)", "same index twice",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_special_values_are_checked(verdict_of, name):
    reference, inputs, body, phrase = CASES[name]
    arguments = "x, n" if "), torch" in inputs else "x"
    task = task_of(reference, inputs, arguments)
    if "double" in inputs:  # shifted values would tie
        task = task.model_copy(update={"domains": {"x": "finite"}})
    verdict = verdict_of(stand_in_kernel(body, arguments=arguments), task)
    assert verdict.status == ("incorrect" if phrase else "passed"), verdict.reason
    assert (phrase or "") in verdict.reason


@pytest.mark.parametrize(
    ("domain", "status"), [("finite", "passed"), ("finite_positive", "passed"), ("positive", "incorrect")]
)
def test_a_task_may_narrow_its_domain(verdict_of, domain, status):
    task = task_of("x.amax(1)", X).model_copy(update={"domains": {"x": domain}})
    assert verdict_of(stand_in_kernel(f"return {DROPS_NAN}.amax(1)"), task).status == status


def test_integers_may_be_kept_as_given(verdict_of):
    task = task_of(f"{MEAN}.clamp(min=1)", LENGTHS.replace("901", "2**30"), "x, n")
    task = task.model_copy(update={"domains": {"n": "as_given"}})
    assert verdict_of(stand_in_kernel(f"return {MEAN}", arguments="x, n"), task).status == "passed"


SHAPES = st.lists(st.integers(0, 9), max_size=4)


@given(SHAPES, st.sampled_from(list(special_values.VALUES)), st.sampled_from([None, *POSITIONS]), st.randoms())
def test_planting_changes_nothing_but_to_its_value(shape, change, place, rng):
    tensor = (torch.rand(shape[::-1]) + 1).permute(tuple(reversed(range(len(shape)))))
    before, variation = tensor.clone(), Variation(change=change, inputs=("x",), position=place)
    planted = special_values.plant(tensor, variation, rng)
    special = special_values.holds_value(planted, change)
    assert torch.equal(tensor, before) and torch.equal(planted[~special], tensor[~special])
    assert planted.stride() == before.stride() and bool(special.any()) == bool(tensor.numel())
    assert ("There x" in special_values.describe({"x": planted}, variation, shape, [0] * len(shape))) == bool(
        tensor.numel()
    )


@given(st.integers(4, 300), st.integers(3, 300), st.integers())
def test_a_mask_covers_every_threads_first_value_a_whole_row_and_the_last_tile(rows, cols, seed):
    masked = special_values.plant(torch.ones(rows, cols), Variation(change="masked"), random.Random(seed)).isinf()
    assert masked[0].tolist() == [True] * (cols - 1) + [False] == masked[-1].tolist()[::-1]
    assert masked.all(1).any()


@given(st.integers(-9, 9), st.integers(1, 2**40), st.integers(2, 50), st.sampled_from(list(INTEGER_ENDS)))
def test_steered_draws_reach_their_ends_and_stay_valid(low, span, count, change):
    with ExtremeDraws(change, uniforms=False):
        draws = torch.randint(low, low + span, (count,)), torch.empty(count, dtype=torch.int64).random_(low, low + span)
        like, order = torch.randint_like(draws[0], low, low + span), torch.randperm(count)
    ends = {"lowest": (low, low), "highest": (low + span - 1,) * 2, "both_ends": (low, low + span - 1)}[change]
    assert all(tuple(map(int, drawn.aminmax())) == ends for drawn in (*draws, like))
    assert sorted(order.tolist()) == list(range(count)) and order[0] in (0, count - 1)


VALUES = st.sampled_from([math.nan, math.inf, -math.inf, 0.0, 1.0, -3.0])


@given(VALUES, VALUES)
def test_any_value_that_is_not_finite_matches_any_other_and_no_finite_one(got, expected):
    output, exact = torch.tensor([got, 1.0]), torch.tensor([expected, 1.0], dtype=torch.float64)
    matches = got == expected or not (math.isfinite(got) or math.isfinite(expected))
    assert (comparison.largest_error_where_finite(output, exact, None) == 0) == matches
    assert comparison.differs(output, exact, 1e-3, 1).tolist() == [not matches, False]
