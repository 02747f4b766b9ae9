"""Optimizer steps and caches: many written tensors, small changes, and few rows among many."""

from types import SimpleNamespace

import pytest
import torch
from function_reference import FunctionReference
from samples import judge, stand_in_kernel, task_of

from kernelkiln.evaluator.correctness.update_check import Update, first_wrong_update
from kernelkiln.numerics.comparison import Result, largest_errors
from kernelkiln.numerics.decision import OutputComparison
from kernelkiln.numerics.tolerance import ErrorLimit
from kernelkiln.records import Shape
from kernelkiln.runtime.torch_compat import TorchDispatchMode
from kernelkiln.tasks.task_reader import read_task

ADAMW = """
step += 1
b1, b2 = torch.tensor([0.9, 0.999], device=lr.device)
c1, c2 = 1 - (step * b1.log2()).exp2(), 1 - (step * b2.log2()).exp2()
for n, (p, g, m, v) in enumerate(zip(params, grads, exp_avgs, exp_avg_sqs)):
    m.copy_(b1.double() * m + (1 - b1) * g.double())
    v.copy_(b2 * v + (1 - b2) * g * g)
    p.sub_(lr * (m / c1 / ((v / c2).sqrt() + 1e-8) + 0.1 * p))
"""
# A change to the right kernel, and a phrase of the refusal.
FAULTS = {
    "no decay": (" + 0.1 * p", "", "of the change that the reference makes to it"),
    "no decay in one tensor": ("0.1 * p", "0.1 * p * (n != 7)", "The updated params[7] is off by"),
    "no bias correction": ("m / c1", "m", "The updated params[0]"),
    "a tensor skipped": ("    m.copy_", "    if n == 5: continue\n    m.copy_", "params[5] is as it was before"),
    "a tail skipped": ("    p.sub_(", "    p.view(-1)[:-1].sub_((", "These values were not written"),
}


def adamw(body):
    task = read_task("adamw_step")
    sizes = {"layers": 1, "width": 16, "vocabulary": 301, "positions": 5}
    update = {"shapes": (Shape(name="small", sizes=sizes),), "source": task.source.replace("0.95", "0.999")}
    members = "def __init__(self, *_):\n    super().__init__()\n"
    kernel = stand_in_kernel(body, arguments="params, grads, exp_avgs, exp_avg_sqs, step, lr", members=members)
    return kernel, task.model_copy(update=update | {"baselines": {}, "ranges": {}})


def test_adamw_passes_with_another_formula(verdict_of):
    verdict = verdict_of(*adamw(ADAMW))
    assert verdict.status == "passed", verdict.reason


@pytest.mark.parametrize("name", FAULTS)
def test_adamw_with_a_fault_is_refused(on_stand_in, name):
    old, new, phrase = FAULTS[name]
    body = ADAMW.replace(old, new).rstrip() + (".view(-1)[:-1])" if name == "a tail skipped" else "")
    kernel, task = adamw(body)
    # At the task's highest rates, the check of values would find a missing decay before the check of changes does.
    source = task.source.replace("randint(0, 50", "randint(0, 9").replace("6e-4 * (0.1 +", "3e-4 * (0.2 +")
    task = task.model_copy(update={"source": source})
    verdict = judge(on_stand_in, kernel, task)
    assert verdict.status == "incorrect" and phrase in verdict.reason, verdict.reason


APPEND = "cache.index_copy_(0, at, {}).shape and None"
ROTATED = "x * 0.6 - x.flip(1) * 0.8"
CACHES = {"zeros": "torch.zeros(2000, 64)", "large values": "1000 * torch.randn(2000, 64)"}
# What a kernel does, and a phrase of the refusal or None.
WRITES = {
    "in float32": ("cache[at] = (x.float() * 0.6 - x.flip(1).float() * 0.8).bfloat16()", None),
    "one row missing": (f"cache[at[1:]] = ({ROTATED})[1:]", "These values were not written."),
    "one row a tenth off": (f"cache[at] = {ROTATED}\ncache[at[2]] *= 1.1", "is wrong in"),
    "one row more": (f"cache[at] = {ROTATED}\ncache[1999] = x[0]", "The reference leaves these values as they were."),
}


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("name", WRITES)
def test_one_row_of_a_large_cache_counts(on_stand_in, name, cache):
    (body, phrase), arguments = WRITES[name], "x, cache, at"
    inputs = f"torch.randn(8, 128).bfloat16()[:, 64:], ({CACHES[cache]}).bfloat16(), torch.randperm(1999)[:8]"
    task = task_of(APPEND.format(ROTATED), inputs, arguments)
    verdict = judge(on_stand_in, stand_in_kernel(body, arguments=arguments), task)
    assert verdict.status == ("incorrect" if phrase else "passed"), verdict.reason
    assert not phrase or (phrase in verdict.reason and "x has strides [128, 1]" in verdict.reason)


class CountedWork(TorchDispatchMode):
    """Counts the operators that would launch a kernel on a GPU, or wait for it."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


def test_many_results_take_no_more_launches_than_few():
    def launches(count):
        before = list(torch.randn(count, 9))
        runs = SimpleNamespace(exact=[0.9 * tensor.double() for tensor in before])
        results = [Result(exact.float(), exact, before=old) for exact, old in zip(runs.exact, before, strict=True)]
        updates = [Update(result.before, result.output, ErrorLimit(torch.float32), 1) for result in results]
        with CountedWork() as work:
            assert max(largest_errors(results)) < 1e-7
            assert first_wrong_update(dict(enumerate(updates)), runs, is_own=True) is None
        return work.count

    assert launches(4) == launches(400)


def test_many_results_on_steps_take_no_more_runs_of_the_reference_than_few():
    def runs(count):
        reference = FunctionReference(lambda x: [(x + 1).floor() + n + x / 7 for n in range(count)])
        x = torch.cat([torch.tensor([-1e-9]), torch.linspace(0.1, 0.9, 1999)])
        outputs = [y * (1 + 1e-6) for y in reference.native([x])]
        assert outputs[0][0] - reference.exact([x])[0][0] > 0.9
        OutputComparison(reference, [x], outputs, False).errors()
        return reference.runs

    assert runs(4) == runs(40)
