"""Any order among ties is right, also where the indices are only used inside, and so is any rounding of a cumsum."""

import functools

import pytest
import torch
from function_reference import refusal
from hypothesis import given
from hypothesis import strategies as st

from kernelkiln.numerics.choice_modes import Steered

ORDERS = ("first", "last", "shuffled")


def ranked(scores, ties, descending=True):
    """Sorts the last dimension. With no rule for ties, it is the reference's own unstable sort."""
    if ties is None:
        return scores.sort(descending=descending)
    size = scores.shape[-1]
    mixed = {"first": torch.arange(size), "last": torch.arange(size).flip(0), "shuffled": torch.randperm(size)}[ties]
    values, order = scores[..., mixed].sort(descending=descending, stable=True)
    return values, mixed[order]


def summed(terms, ties):
    """A kernel's sums round otherwise: here in float32, within runs of 128 and then from one run to the next."""
    if ties is None:
        return terms.cumsum(-1)
    runs = torch.nn.functional.pad(terms, (0, -terms.shape[1] % 128)).unflatten(1, (-1, 128)).numpy().cumsum(2)
    runs[:, 1:] += runs[:, :-1, -1:].cumsum(1)
    return torch.from_numpy(runs).flatten(1)[:, : terms.shape[1]].cummax(1).values


def nucleus(logits, ties, p):
    probs, order = ranked(logits.float().softmax(-1), ties)
    return probs * (summed(probs, ties) - probs < p), order


def sample(logits, u, ties=None, p=0.9, step=0, search="searchsorted"):
    probs, order = nucleus(logits, ties, p)
    sums = summed(probs, ties)
    target = u[:, None] * sums[:, -1:]
    if search == "searchsorted":
        at = torch.searchsorted(sums, target)
    else:
        at = (sums >= target).int().argmax(-1, keepdim=True) if search == "argmax" else (sums < target).sum(-1, True)
    return order.gather(1, (at + step).clamp(max=logits.shape[1] - 1))[:, 0]


def sample_top_k(logits, u, ties=None, k=50):
    top, order = (part[:, :k] for part in ranked(logits, ties)) if ties else logits.topk(k)
    sums = summed(top.float().softmax(-1), ties)
    return order.gather(1, (sums < u[:, None]).sum(-1, True).clamp(max=k - 1))[:, 0].int()


def filtered(logits, u, ties=None, p=0.9, as_probs=False):
    probs, order = nucleus(logits, ties, p)
    masked = logits.masked_fill(torch.zeros_like(probs).scatter(1, order, probs) == 0, -torch.inf)
    return masked.float().softmax(-1) if as_probs else masked


def sample_in_vocabulary_order(logits, u, ties=None, p=0.9):
    sums = summed(filtered(logits, u, ties, p, as_probs=True), ties)
    return (sums < u[:, None] * sums[:, -1:]).sum(-1)


def sample_by_race(logits, u, ties=None, p=0.9):
    waits = torch.empty(logits.shape).exponential_(generator=torch.Generator().manual_seed(0))
    return (filtered(logits, u, ties, p, as_probs=True) / waits).argmax(-1)


def logits_and_uniforms(seed, rows=16, vocabulary=4001, dtype=torch.bfloat16, spread=2):
    torch.manual_seed(seed)
    return (spread * torch.randn(rows, vocabulary)).to(dtype), torch.rand(rows)


SAMPLERS = {
    "searchsorted": sample,
    "argmax": functools.partial(sample, search="argmax"),
    "count": functools.partial(sample, search="count"),
    "top-k": sample_top_k,
    "masked logits": filtered,
    "probabilities": functools.partial(filtered, as_probs=True),
    "vocabulary order": sample_in_vocabulary_order,
    "race": sample_by_race,
}


@pytest.mark.parametrize("ties", ORDERS)
@pytest.mark.parametrize("name", SAMPLERS)
def test_sampling_may_break_ties_in_any_order(name, ties):
    for seed in range(3):
        assert refusal(SAMPLERS[name], functools.partial(SAMPLERS[name], ties=ties), logits_and_uniforms(seed)) is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["searchsorted", "masked logits"])
def test_sums_over_a_whole_vocabulary_may_round_otherwise(name, dtype):
    inputs = logits_and_uniforms(0, 4, 128_256, dtype, spread=1)
    kernel = functools.partial(SAMPLERS[name], ties="last")
    assert dtype == torch.float32 or not torch.equal(kernel(*inputs), SAMPLERS[name](*inputs))
    assert refusal(SAMPLERS[name], kernel, inputs) is None


def one_wrong_token(logits, u):
    tokens = sample(logits, u, "last")
    tokens[3] = logits[3].argmin()
    return tokens


WRONG_SAMPLERS = {
    "one wrong token": ("searchsorted", one_wrong_token),
    "the next token": ("searchsorted", functools.partial(sample, ties="last", step=1)),
    "any later token, for an argmax": ("argmax", lambda logits, u: logits.argmin(1)),
    "a wrong threshold": ("searchsorted", functools.partial(sample, ties="last", p=0.91)),
    "biased draws": ("count", lambda logits, u: sample(logits, u**1.05, "first")),
    "a wrong k": ("top-k", functools.partial(sample_top_k, ties="last", k=48)),
    "a filter's threshold": ("masked logits", functools.partial(filtered, ties="last", p=0.901)),
    "all of the last tie": (
        "masked logits",
        lambda x, u: x.masked_fill(x < filtered(x, u).nan_to_num(neginf=99).amin(1, True), -torch.inf),
    ),
    "no filter": ("race", functools.partial(sample_by_race, p=2)),
}


@pytest.mark.parametrize("name", WRONG_SAMPLERS)
def test_a_wrong_sampler_is_refused(name):
    reference, kernel = WRONG_SAMPLERS[name]
    assert refusal(SAMPLERS[reference], kernel, logits_and_uniforms(1, rows=32, vocabulary=1001))


def routed(x, gate, experts, ties=None, wide=False, skip=0):
    scores = (x.float() @ gate.float() if wide else x @ gate).softmax(-1)
    top, chosen = (part[..., skip : skip + 4] for part in ranked(scores, ties)) if ties else scores.topk(4)
    mixed = (top[..., None] * experts[chosen]).sum(-2) / top.sum(-1, True)
    return mixed.to(x.dtype), chosen.flatten().bincount(minlength=len(experts))


def moe_inputs(seed):
    torch.manual_seed(seed)
    return torch.randn(2, 128, 64).bfloat16(), (torch.randn(64, 32) / 8).bfloat16(), torch.randn(32, 24).bfloat16()


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("ties", ORDERS)
def test_routing_may_follow_ties_and_the_rounding_of_scores(ties, wide):
    for seed in range(3):
        assert refusal(routed, functools.partial(routed, ties=ties, wide=wide), moe_inputs(seed)) is None


def test_one_token_with_a_wrong_expert_is_refused():
    def kernel(*inputs):
        mixed, counts = routed(*inputs, ties="last")
        mixed[1, 5] = routed(*inputs, ties="last", skip=1)[0][1, 5]
        return mixed, counts

    assert "[1, 5, " in refusal(routed, kernel, moe_inputs(0))


def test_routing_that_differs_does_not_widen_the_limit():
    def kernel(*inputs):
        mixed, counts = routed(*inputs, wide=True)
        return mixed * 1.1, counts

    assert "Result 1" in refusal(routed, kernel, moe_inputs(0))


GROUPINGS = {
    "rows": lambda x, order: x[order // 2],
    "computed rows": lambda x, order: (x[order // 2] @ torch.ones(24, 24, dtype=x.dtype).tril()).tanh(),
    "tokens": lambda x, order: order // 2,
    "places": lambda x, order: torch.empty_like(order).scatter(0, order, torch.arange(len(order))).view(-1, 2),
    "rows and order": lambda x, order: (x[order // 2], order.int()),
}


def grouped(name, ties=None, stable=False):
    def run(x, experts):
        ids = experts.flatten()
        return GROUPINGS[name](x, ids.argsort(stable=True) if stable else ranked(ids, ties, False)[1])

    return run


def tokens_and_experts():
    torch.manual_seed(0)
    return torch.randn(300, 24), torch.randint(8, (300, 2))


@pytest.mark.parametrize("name", GROUPINGS)
def test_tokens_may_come_in_any_order_within_an_expert_unless_the_sort_is_stable(name):
    x, experts = tokens_and_experts()
    assert refusal(grouped(name), grouped(name, "shuffled"), (x, experts)) is None
    assert refusal(grouped(name, stable=True), grouped(name, "shuffled"), (x, experts))
    moved = experts.clone()
    moved[7, 0] = (moved[7, 0] + 3) % 8
    assert refusal(grouped(name), lambda x, _: grouped(name, "shuffled")(x, moved), (x, experts))


def test_a_stable_sort_of_floats_with_one_tie_is_exact():
    x = torch.randperm(99).float()
    x[x == 7] = 8
    assert "stable sort" in refusal(lambda x: x.argsort(stable=True), lambda x: ranked(x, "last", False)[1], [x])


def test_a_finite_mask_does_not_make_all_scores_tie():
    def masked(x):
        return (x * 1.1).masked_fill(torch.arange(x.shape[1]) < 4, -1e30)

    x = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))
    assert refusal(lambda x: masked(x).argmax(1), lambda x: masked(x).topk(9).indices[:, 8], [x])


SELECTIONS = {
    "topk": lambda x, dim: x.topk(2, dim),
    "smallest": lambda x, dim: x.topk(2, dim, largest=False),
    "sort": lambda x, dim: x.sort(dim),
    "max": lambda x, dim: x.max(dim),
    "median": lambda x, dim: x.median(dim),
    "kthvalue": lambda x, dim: x.kthvalue(2, dim),
}


@given(st.lists(st.integers(2, 4), min_size=1, max_size=3), st.sampled_from(list(SELECTIONS)), st.integers(0, 999))
def test_no_steering_changes_the_scores_that_are_selected(shape, name, seed):
    torch.manual_seed(seed)
    x, dim = torch.randint(3, shape).float(), seed % len(shape)
    with Steered() as plain:
        expected = SELECTIONS[name](x, dim).values
    with Steered({0: torch.randint_like(plain.made[0].indices, -1, 5)}, {0: 0}):
        values, indices = SELECTIONS[name](x, dim)
    indices = indices.reshape(*shape[:dim], -1, *shape[dim + 1 :])
    assert torch.equal(values, expected) and torch.equal(x.gather(dim, indices).view_as(values), values)
    assert indices.sort(dim).values.diff(dim=dim).all()


@given(st.lists(st.sampled_from([0.0, 1e-6, 1.0]), min_size=1, max_size=6).filter(any), st.floats(-1, 1), st.data())
def test_no_shift_of_a_threshold_picks_a_value_of_probability_zero(weights, shift, data):
    weights, u = torch.tensor([weights]).double(), data.draw(st.sampled_from([0, 1e-9, 0.5, 1 - 1e-9]))
    with Steered({0: torch.tensor([shift])}, {0: 1e-3}):
        at = torch.searchsorted(sums := weights.cumsum(1), u * sums[:, -1:], right=True)
    assert weights[0, at] > 0
