"""The nine built-in tasks of serving and training: their costs, their references, and their seeds and baselines."""

import subprocess
import sys

import pytest
import torch
from builtin_tasks import HARD_TASKS, SIXTEEN
from samples import CHECKOUT, judge

import kernelkiln
from kernelkiln.evaluator import loading, task_source
from kernelkiln.evaluator.tools.sanitizer import MAX_STAND_IN_FLOPS, with_stand_ins
from kernelkiln.tasks.finder import builtin_names
from kernelkiln.tasks.task_reader import read_task, read_task_seeds

CPU = torch.device("cpu")
# At the main shape: the megabytes of all tensors, and the matmuls' GFLOPs and precision. Then its own baselines.
COSTS = {
    "paged_decode": (1075, 4, "bfloat16", ["flex"]),
    "causal_attention": (336, 550, "bfloat16", ["cudnn", "flash"]),
    "fp8_linear": (193, 481, "float8_e4m3fn", ["fast_accum"]),
    "int4_linear": (62, 0, "bfloat16", ["bfloat16", "int4pack"]),
    "moe_experts": (638, 309, "bfloat16", []),
    "top_p_sample": (33, 0, "float32", []),
    "linear_cross_entropy": (1118, 12911, "bfloat16", ["liger"]),
    "dropout_add_layernorm": (470, 0, "bfloat16", []),
    "adamw_step": (3484, 0, "float32", ["fused"]),
}


def test_every_built_in_task_is_in_one_of_the_two_runs():
    assert sorted([*SIXTEEN, *HARD_TASKS]) == builtin_names()


@pytest.mark.parametrize("name", HARD_TASKS)
def test_each_has_its_costs_and_open_sizes_and_fits_the_gpu_and_the_sanitizer(name, without_gpu):
    task = read_task(name)
    main = (facts := without_gpu.inspect(task, with_neighbours=False)).shapes[task.main_shape.name]
    found = round(main.bytes_moved / 1e6), round(main.flops / 1e9), main.precision, sorted(task.baselines)
    assert found == COSTS[name] and task.ranges and not without_gpu.too_large(task, facts)
    cases, too_long = with_stand_ins(task, facts, facts.declared(task))
    assert too_long == ["large"] * (main.flops > 2e11) == [case.name for case in cases[len(cases) - len(too_long) :]]
    if too_long:
        assert MAX_STAND_IN_FLOPS / 4 < max(case.facts.flops for case in cases[:-1]) <= MAX_STAND_IN_FLOPS


@pytest.mark.parametrize("name", HARD_TASKS)
def test_the_seed_is_right_at_the_untimed_shape(name, without_gpu):
    task, (seed,) = read_task(name), read_task_seeds(name)
    small = tuple(shape.model_copy(update={"weight": 1}) for shape in task.shapes if not shape.weight)
    verdict = judge(without_gpu, seed.kernel, task.model_copy(update={"shapes": small, "ranges": {}}))
    assert verdict.status == "needs_gpu" and not verdict.advice, verdict.reason
    assert verdict.emulated == (name != "causal_attention"), "only that seed uses tensor cores"


def at_the_untimed_shape(name):
    task = read_task(name)
    module = task_source.load_task(task, task.shapes[-1], CPU)
    model = loading.construct(module.Model, module, task, CPU)
    inputs = loading.make_inputs(module, task, CPU)
    return model.float(), [x.float() if x.is_floating_point() else x for x in inputs]


def test_the_gradients_of_linear_cross_entropy_are_autograds():
    model, (x, targets) = at_the_untimed_shape("linear_cross_entropy")
    with torch.enable_grad():
        loss = torch.nn.functional.cross_entropy(x.requires_grad_() @ model.weight.requires_grad_().T, targets)
        expected = loss, *torch.autograd.grad(loss, (x, model.weight))
    assert -100 in targets
    torch.testing.assert_close(model(x, targets), expected)


def test_paged_decode_reads_only_the_tokens_within_each_length():
    model, (q, keys, values, table, lengths) = at_the_untimed_shape("paged_decode")
    lengths[:] = torch.tensor([1, 17, 80])
    expected = []
    for query, pages, length in zip(q, table, lengths, strict=True):
        k, v = (cache[pages].flatten(0, 1)[:length].transpose(0, 1) for cache in (keys, values))
        expected.append(torch.nn.functional.scaled_dot_product_attention(query[:, None], k, v, enable_gqa=True)[:, 0])
    keys[table[0, 0], 1:] = values[table[1, 2:]] = torch.nan
    torch.testing.assert_close(model(q, keys, values, table, lengths), torch.stack(expected))


def test_moe_experts_sends_each_token_through_its_own_experts():
    model, (x, experts, gates) = at_the_untimed_shape("moe_experts")
    gate, up = torch.einsum("tkoi,ti->tko", model.gate_up[experts], x).chunk(2, dim=-1)
    expected = torch.einsum("tkoi,tki,tk->to", model.down[experts], torch.nn.functional.silu(gate) * up, gates)
    torch.testing.assert_close(model(x, experts, gates), expected, rtol=1e-4, atol=1e-4)


def test_the_committed_run_is_of_these_tasks_and_can_be_resumed():
    run = kernelkiln.open_run(CHECKOUT / "runs/hard")
    assert list(run.tasks) == HARD_TASKS and (run.folder / "run.sqlite").stat().st_size <= 10**7
    for name, part in run.tasks.items():
        assert part.task.as_requested == read_task(name)
        assert read_task_seeds(name)[0].kernel in [own.kernel for own in part.attempts if not own.failed]
    assert {own.label for own in run.attempts if own.reply} == {"model-written, imported from a batch file"}


def test_the_manuals_table_is_that_of_the_committed_run():
    printed = subprocess.run([sys.executable, CHECKOUT / "benchmarks/hard.py"], capture_output=True, text=True).stdout
    rows = [line for line in printed.splitlines() if line.startswith("|")]
    assert len(rows) == 13 and "\n".join(rows) in (CHECKOUT / "docs/results.md").read_text()
