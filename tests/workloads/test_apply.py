"""What an export's `apply` does with other sizes and other models."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from exported import run_without_kernelkiln
from small_models import WORKLOADS, exported_package, without_inductor
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import compile_fx

import kernelkiln
from kernelkiln.exporter.export_runtime.model_swaps import SwapPlan, apply_plan


@pytest.fixture
def inference():
    with without_inductor(), torch.no_grad():
        yield


def test_apply_follows_sizes_and_weights_and_reports_each_mismatch(optimize, small, tmp_path, inference):
    workload = small("gated_mlp")
    run = optimize(workload.path)
    package, model = exported_package(run, tmp_path), workload.get_model()
    original = copy.deepcopy(model)

    def launches(swapped, expected, x):
        package.gpu.launched.clear()
        torch.testing.assert_close(swapped(x), expected(x))
        return len(package.gpu.launched)

    assert package.apply(package.apply(model)) is model
    assert [launches(model, original, torch.randn(rows, 32)) for rows in (6, 1, 77, 300)] == [4] * 4
    model.load_state_dict((original := workload.get_model()).state_dict())
    assert launches(model, original, torch.randn(6, 32)) == 4
    assert launches(torch.compile(model, backend="aot_eager"), original, torch.randn(6, 32)) == 4
    assert launches(pickle.loads(pickle.dumps(model)), original, torch.randn(6, 32)) == 0

    other_eps, wider = workload.get_model(), workload.module.Net(48)
    other_eps.second[1].norm.eps = 1e-2
    too_many = run.task("gated_block").task.ranges["x_dim0"].max + 1
    for changed, x, count, message in [
        (
            other_eps,
            torch.randn(6, 32),
            3,
            r"matches 3 regions in a call of the model with the shape \[6, 32\], and not 4",
        ),
        (wider, torch.randn(6, 48), 0, "matches 0 regions"),
        (workload.get_model().double(), torch.randn(6, 32).double(), 0, "matches 0 regions"),
        (workload.get_model(), torch.randn(too_many, 32), 0, "matches no region"),
    ]:
        torch.compiler.reset()
        package._kiln.fallback._warned.clear()
        package.set_strict(False)
        with pytest.warns(package.FallbackWarning, match=message):
            assert launches(package.apply(copy.deepcopy(changed)), changed, x) == count
    with pytest.raises(TypeError, match=r"Give an nn\.Module"):
        package.apply("model")

    written = kernelkiln.export(run, tmp_path / "alone", test=False)
    assert written.swaps == ("gated_block",) and "alone.apply(model)" in (written.folder / "README.md").read_text()
    script = """
import torch, alone, gated_mlp
from torch._inductor import compile_fx
compile_fx.compile_fx = lambda graph, *_, **__: graph.forward
model, x = gated_mlp.get_model().requires_grad_(False), torch.randn(6, 32)
expected, explained = model(x), alone.explain(alone.apply(model), x)
print(torch.allclose(explained.result, expected), explained.decisions[0].calls, alone.remove(model) is model)
"""
    assert run_without_kernelkiln(script, written.folder, WORKLOADS) == "True 4 True\n"


def test_a_cache_that_a_step_writes_is_a_static_input_of_its_cuda_graph():
    static = []

    def compiler(graph, inputs):
        static.extend(torch._guards.TracingContext.get().fw_metadata.static_input_indices)
        return graph

    class Step(torch.nn.Module):
        def forward(self, x, cache, position):
            cache.index_copy_(0, position, x)
            return (cache > 0) & (x > 0)

    backend = aot_autograd(fw_compiler=compiler)
    with mock.patch.object(compile_fx, "compile_fx", lambda graph, inputs, **_: backend(graph, inputs)):
        step = apply_plan("", SwapPlan([""], {"triton.cudagraphs": True}), Step())
        step(torch.ones(1, 3), cache := torch.zeros(4, 3), torch.tensor([2]))
    assert static == [0] and cache[2].tolist() == [1, 1, 1]  # Dynamo lists the inputs in the order of their first use
