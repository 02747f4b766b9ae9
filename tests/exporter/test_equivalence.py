"""The proof that a reference computes the same for other leading dimensions, or under autocast."""

import functools
import random

import pytest
import torch
from torch.nn import functional

from kernelkiln.exporter.export_runtime.equivalence import Layout, are_equivalent, trace

CPU, WEIGHT = torch.device("cpu"), torch.randn(4, 4, generator=torch.Generator().manual_seed(0))


def traced(function, *tensors, autocast=None):
    return trace(lambda given: function(*given), [Layout(x.shape, x.stride(), x.dtype) for x in tensors], CPU, autocast)


def is_proven(function, x):
    return are_equivalent(traced(function, x), traced(function, x.reshape(-1, x.shape[-1])))


def written_in_place(x):
    y = x * 2
    y += x
    return y.relu_()


def written_through_a_view(x):
    y = x * 2
    y[0] += 1
    return y


BY_ROW = {
    "softmax": lambda x: x.softmax(-1),
    "layer norm": lambda x: functional.layer_norm(x, (4,), WEIGHT[0], WEIGHT[1]),
    "rms norm": lambda x: functional.rms_norm(x, (4,), WEIGHT[0]),
    "linear": lambda x: functional.gelu(functional.linear(x, WEIGHT, WEIGHT[0])),
    "matmul": lambda x: x @ WEIGHT,
    "mean of a row": lambda x: x - x.double().mean(-1, keepdim=True).float(),
    "mean of all": lambda x: x - x.mean(),
    "loss": lambda x: x + functional.huber_loss(x, x * 3),
    "halves": lambda x: torch.cat((-x[..., 2:], x.chunk(2, -1)[0]), -1),
    "topk": lambda x: x.topk(4).values.cumsum(-1),
    "in place": written_in_place,
    "flattens itself": lambda x: x.reshape(-1, 4).softmax(0).view_as(x),
}
NOT_BY_ROW = {
    "softmax over dim 1": lambda x: x.softmax(1),
    "mean of the batch": lambda x: x - x.mean(0),
    "mean of the tokens": lambda x: x - x.mean(-2, keepdim=True),
    "running sum of the tokens": lambda x: x.cumsum(-2),
    "reads a size": lambda x: x / x.shape[0],
    "reads the rank": lambda x: x + 1 if x.ndim == 2 else x,
    "first row": lambda x: x + x[:1],
    "positions": lambda x: x + torch.arange(x.shape[-2])[:, None],
    "roll": lambda x: x.roll(1, -2),
    "transposes": lambda x: x.mT.reshape(x.shape),
    "attention": lambda x: (x @ x.mT) @ x,
    "a write through a view": written_through_a_view,
    "as_strided": lambda x: x.as_strided(x.shape, (1,) * x.ndim) * 1,
}


@pytest.mark.parametrize("name", [*BY_ROW, *NOT_BY_ROW])
def test_only_an_operation_on_rows_is_proven(name):
    function, x = (BY_ROW | NOT_BY_ROW)[name], torch.randn(2, 3, 4)
    assert torch.allclose(function(x).reshape(6, 4), function(x.view(6, 4)), atol=1e-5) == (name in BY_ROW)
    assert is_proven(function, x) == (name in BY_ROW)


def test_whatever_is_proven_holds_for_real_values():
    rng, proven = random.Random(0), 0
    torch.manual_seed(0)
    for _ in range(150):
        steps = rng.choices([*BY_ROW.values(), *NOT_BY_ROW.values()], k=rng.randint(1, 3))
        x = torch.randn(*rng.choices((1, 2, 4), k=rng.randint(0, 3)), 4)

        def chain(x, steps=steps):
            for step in steps:
                x = step(x)
            return x

        if is_proven(chain, x):
            proven += 1
            torch.testing.assert_close(chain(x).flatten(), chain(x.view(-1, 4)).flatten(), rtol=1e-3, atol=1e-3)
    assert 30 < proven < 120


def test_a_table_that_the_reference_caches_stays_real():
    table = functools.cache(torch.arange)
    assert traced(lambda x: x + table(4), torch.empty(2, 4))
    assert type(table(4)) is torch.Tensor and table(4).tolist() == [0, 1, 2, 3]


def test_operands_must_be_broadcast_alike():
    x, flat = torch.empty(2, 2, 4), traced(torch.add, torch.empty(4, 4), torch.empty(4, 1))
    assert are_equivalent(traced(torch.add, x, torch.empty(2, 2, 1)), flat)
    assert not are_equivalent(traced(torch.add, torch.empty(4, 1, 4), torch.empty(4, 1)), flat)


def test_a_reference_that_reads_values_or_addresses_or_is_invalid_is_not_traced():
    for function in (
        lambda x: x * x.max().item(),
        lambda x: x + x.data_ptr(),
        lambda x: x[x > 0],
        lambda x: x.softmax(2),
    ):
        assert traced(function, torch.empty(2, 4)) is None


@pytest.mark.parametrize(("dtype", "is_same"), [(torch.bfloat16, True), (torch.float32, False), (torch.half, False)])
def test_autocast_changes_only_what_it_casts(dtype, is_same):
    x = torch.empty(4, 4, dtype=dtype)
    assert are_equivalent(traced(torch.mm, x, x), cast := traced(torch.mm, x, x, autocast="bfloat16")) == is_same
    assert cast.outputs[0].dtype == torch.bfloat16
