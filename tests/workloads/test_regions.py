"""Finds regions in this process, and swaps each for its own task's code."""

import collections
import contextlib
import copy
import functools
import types

import pytest
import torch
from exported import like_the_reference
from samples import with_made_up_baselines
from small_models import WORKLOADS

from kernelkiln.exporter.export_runtime.graph_rewriting import Swap, rewrite
from kernelkiln.exporter.export_runtime.model_calls import compiled_call, intercept
from kernelkiln.tasks.exportability import reasons_not_to_export
from kernelkiln.workloads.entry_points import entry_points_of, find_phases
from kernelkiln.workloads.regions.catalogue import RegionCatalogue
from kernelkiln.workloads.regions.costs import RegionCosts
from kernelkiln.workloads.regions.recorder import GraphRecorder
from kernelkiln.workloads.snapshot import LoadedWorkload

ANY_SIZE = (1, 10**6, 1)


def catalogue_of(model, run):
    torch.compiler.reset()
    workload = LoadedWorkload(copy.deepcopy(model), run, torch.device("cpu"))
    phases = find_phases(workload)
    recorder = GraphRecorder(workload, entry_points_of(phases))
    (costs := RegionCosts(recorder.calls, None, None)).measure()
    found = RegionCatalogue(workload.model, recorder.calls, list(phases), costs)
    found.entry_points, found.by_name = entry_points_of(phases), {region.name: region for region in found.regions}
    return found


def task_module(task):
    module = types.ModuleType("task")
    exec(task.source, vars(module))
    return module


def as_swap(region, task):
    """A swap whose operation is the task's `Model`, with the weights that it is given."""
    model = task_module(task).Model()
    weights = list(model.state_dict())
    inputs = [name for name in region.pattern.inputs if name not in weights]

    def function(values, _):
        return torch.func.functional_call(
            model, dict(zip(weights, values[len(inputs) :], strict=True)), values[: len(inputs)]
        )

    operation = types.SimpleNamespace(spec=types.SimpleNamespace(inputs=inputs, weights=weights), function=function)
    ranges = dict.fromkeys(region.pattern.sizes, ANY_SIZE)
    return Swap(region.name, **dict(region.pattern), shapes=[{}], ranges=ranges), operation


def run_swapped(model, run, found, names):
    """Gives the workload's result, the model after it, and the replacements that ran."""
    torch.compiler.reset()
    swaps, ran = [as_swap(found.by_name[name], found.tasks[name]) for name in names], collections.Counter()

    def backend(graph, _):
        counts = rewrite(graph, swaps)
        return lambda *inputs: ran.update(counts) or graph.forward(*inputs)

    model = copy.deepcopy(model)
    for module in map(model.get_submodule, found.entry_points):
        intercept(module, functools.partial(compiled_call(module, backend)))
    torch.manual_seed(0)
    return run(model), model, ran


def assert_same_when_swapped(model, run, found, names, unswapped=None):
    result, swapped, ran = run_swapped(model, run, found, names)
    expected, original, _ = unswapped or run_swapped(model, run, found, [])
    torch.testing.assert_close((result, swapped.state_dict()), (expected, original.state_dict()), rtol=0, atol=0)
    return ran


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in WORKLOADS.glob("*.py")))
def test_every_region_is_found_again_and_its_task_computes_it_exactly(small, name):
    workload = small(name)
    found = catalogue_of(model := workload.get_model(), workload.run)
    for task in found.tasks.values():
        module = task_module(task)
        module.Model()(*module.get_inputs())
    left, unswapped = list(found.tasks), run_swapped(model, workload.run, found, [])
    while left:  # each round swaps regions that do not overlap
        ran = assert_same_when_swapped(model, workload.run, found, left, unswapped)
        assert ran, left
        left = [name for name in left if name not in ran]


class EveryOperator(torch.nn.Module):
    def forward(self, x, counts):
        y = 2 / (x * x + 1) + (1 - x) * (0.5 * x) - 2**x + x**2 - (-x) / 3 + x @ torch.ones_like(x).T @ x
        y[:, 0] = y[:, 1] % 2
        y += (counts // 2 + 7 // (counts + 1) + counts % 3 + 5 % (counts + 1)).float()
        y *= ((1 < counts) & ~(x >= 0) | (counts != 2) ^ (x == 0)).float()  # noqa: SIM300
        first, second = y.split(2, dim=1)
        return first[..., None, ::2] + second[0].add(1).sum()


def run_every_operator(model):
    return model(torch.randn(3, 4), torch.randint(5, (3, 4)))


@pytest.mark.parametrize("profiled_under_one", [True, False])
def test_a_default_device_changes_no_pattern(profiled_under_one):
    contexts = [contextlib.nullcontext(), torch.device("cpu")]
    with contexts[profiled_under_one]:
        found = catalogue_of(model := EveryOperator(), run_every_operator)
    with contexts[not profiled_under_one]:
        result, _, ran = run_swapped(model, run_every_operator, found, ["graph"])
    torch.manual_seed(0)
    assert ran == {"graph": 1} and torch.equal(result, run_every_operator(model))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_static_cache", "residual_training"])
def test_the_judge_accepts_a_regions_task_with_its_cache_or_its_buffers(small, on_stand_in, name):
    workload = small(name)
    found = catalogue_of(workload.get_model(), workload.run)
    task = found.tasks["block" if "block" in found.tasks else "qwen3_decoder_layer"]
    facts = on_stand_in.inspect(task)
    verdict = on_stand_in.evaluate(task, facts, like_the_reference(), 60, with_made_up_baselines(on_stand_in, facts))
    assert verdict.status == "passed" and not reasons_not_to_export(task, facts), verdict.reason


class Masked(torch.nn.Module):
    def forward(self, x, extra):
        if extra.dtype == torch.bool:
            return x.masked_fill(~extra, -9).softmax(-1)
        return (x + extra).softmax(-1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra", "assumed"),
    [
        (torch.ones(9, 9, dtype=torch.bool).tril(), "torch.ones_like(extra).tril()"),
        (torch.ones(9, 9, dtype=torch.bool), "torch.ones_like(extra)"),
        (torch.ones(9, 9, dtype=torch.int64), "torch.ones_like(extra)"),
        (torch.full((9, 9), -1e9).triu(1), "torch.full_like(extra, -1e9).triu(1)"),
        (torch.arange(9)[None], "extra[:, :1] + torch.arange(extra.shape[1])"),
    ],
    ids=["causal", "no padding", "ones", "additive", "positions"],
)
def test_a_kernel_that_assumes_the_profiled_mask_or_positions_is_refused(on_stand_in, extra, assumed):
    task = catalogue_of(Masked(), lambda model: model(torch.randn(9, 9), extra)).tasks["graph"]
    facts, right = on_stand_in.inspect(task), like_the_reference()
    place = next(
        n for n, own in enumerate(task_module(task).get_inputs()) if own.dtype != torch.float32 or own.min() < -1e8
    )
    assuming = f"args = list(args); extra = args[{place}]; args[{place}] = {assumed}; return super()"
    source = "import torch\n" + right.files["model.py"].replace("return super()", assuming)
    wrong = right.model_copy(update={"files": right.files | {"model.py": source}})
    baselines = with_made_up_baselines(on_stand_in, facts)
    verdicts = [on_stand_in.evaluate(task, facts, kernel, 60, baselines) for kernel in (right, wrong)]
    assert [verdict.status for verdict in verdicts] == ["passed", "incorrect"], task.source
