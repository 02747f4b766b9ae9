"""What `apply` returns must outlive the next replay of its CUDA graph. A GPU runs each case again, with real graphs."""

import copy
from unittest import mock

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._inductor import compile_fx

from kernelkiln.evaluator.pytorch_baselines import whole_model_options
from kernelkiln.exporter.export_runtime import model_swaps
from kernelkiln.exporter.export_runtime.cuda_graph_results import ResultCopier

# Inductor warms a graph up in one call and records it in the next, so the others are replays.
CALLS = 5


def reusing_its_results(graph, _):
    """Stands in for a CUDA graph: each call returns the memory that the first one did, with new values."""
    first = []

    def replay(inputs):
        given = {own.untyped_storage() for own in inputs}
        results = graph(*inputs)
        for kept, new in zip(first, results, strict=False):
            if new is not None and new.untyped_storage() not in given:
                kept.untyped_storage().copy_(new.untyped_storage())
        first[:] = first or results
        pairs = zip(first, results, strict=True)
        return [new if new is None or new.untyped_storage() in given else kept.detach() for kept, new in pairs]

    replay._boxed_call = True
    return replay


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.essential])])
def compiled(request, monkeypatch):
    """Gives a model as `apply` compiles it, and a plain copy."""

    def on_cpu(graph, inputs, config_patches):
        compiler = reusing_its_results if config_patches["triton.cudagraphs"] else lambda graph, _: graph.forward
        return aot_autograd(fw_compiler=compiler)(graph, inputs)

    def compiled(model):
        plain = copy.deepcopy(model)
        return model_swaps.apply_plan("", model_swaps.SwapPlan([""], whole_model_options("compile")), model), plain

    if request.param == "cpu":
        monkeypatch.setattr(compile_fx, "compile_fx", on_cpu)
        monkeypatch.setattr(model_swaps, "ResultCopier", lambda graph: ResultCopier(graph, "cpu"))
    with torch.device(request.param), mock.patch.dict(counters["inductor"], cudagraph_skips=0):
        yield compiled
        assert not counters["inductor"]["cudagraph_skips"]
    torch.compiler.reset()


class WithFirstRow(torch.nn.Linear):
    def forward(self, x):
        hidden = super().forward(x).tanh()
        return hidden, hidden[0], x[1], hidden.sum()


def test_earlier_outputs_keep_their_values_and_what_they_share(compiled):
    model, plain = compiled(WithFirstRow(8, 8))
    inputs = [torch.randn(3, 8) for _ in range(CALLS)]
    with torch.no_grad():
        found = list(map(model, inputs))
        torch.testing.assert_close(found, list(map(plain, inputs)))
    hidden, first_row, row_of_input, _ = found[-1]
    assert first_row.data_ptr() == hidden.data_ptr() and row_of_input.data_ptr() == inputs[-1][1].data_ptr()


class WithGraphBreak(torch.nn.Linear):
    def forward(self, x):
        hidden = super().forward(x).tanh()
        torch._dynamo.graph_break()
        return super().forward(hidden) + x


@pytest.mark.parametrize("kind", [torch.nn.Linear, WithFirstRow, WithGraphBreak])
def test_gradients_accumulate_over_steps_and_those_of_inputs_last(compiled, kind):
    def gradients(model):
        inputs = [own.clone().requires_grad_() for own in batches]
        for x in inputs:
            sum(own.square().sum() for own in model(x)).backward()
        return [own.grad for own in (*inputs, *model.parameters())]

    batches = [torch.randn(3, 8) for _ in range(CALLS)]
    torch.testing.assert_close(*map(gradients, compiled(kind(8, 8))), rtol=1e-4, atol=1e-4)


class CachedStep(torch.nn.Module):
    def forward(self, x, cache, position):
        return cache.index_copy_(0, position, x).sum(0)


def test_a_step_writes_each_cache_that_it_is_given(compiled):
    def decode(model):
        caches = [torch.zeros(CALLS, 8) for _ in range(2)]
        steps = [(rows[[at]] + n, own, torch.tensor([at])) for n, own in enumerate(caches) for at in range(CALLS)]
        return [model(*step) for step in steps], caches

    rows = torch.randn(CALLS, 8)
    torch.testing.assert_close(*map(decode, compiled(CachedStep())))
