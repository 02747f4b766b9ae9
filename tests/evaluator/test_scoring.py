"""Scores by KernelBench's rules. Each outcome in CASES is what its own evaluator (423217d) gives on the CPU."""

import pytest
from samples import LEAKY, module_kernel, stand_in_kernel, task_of

from kernelkiln.records import Task

RIGHT, WRONG, UNCOMPILED = (True, True), (True, False), (False, False)
LEAKY_RELU = task_of("nn.functional.leaky_relu(x, 0.1)")
LINEAR = task_of("self.layer(x)", constructor="self.layer = nn.Linear(129, 5)")
NORM = task_of("self.layer(x)", constructor="self.layer = nn.BatchNorm1d(129)")
SQUARE = Task(name="square", source=task_of("x * x", "torch.rand(rows, 9)").source + "rows = 8\n")


def sample(body, constructor="pass", before="", arguments="x"):
    return module_kernel(
        f"import os, torch\nfrom torch import nn\n{before}\nclass ModelNew(nn.Module):\n    calls = 0\n"
        f"    def __init__(self):\n        super().__init__()\n        {constructor}\n"
        f"    def forward(self, {arguments}):\n        self.calls += 1\n        return {body}\n"
    )


CASES = {
    "only PyTorch": (LEAKY_RELU, sample("x.maximum(0.1 * x)"), RIGHT),
    "right only for the task's own inputs": (LEAKY_RELU, sample("x.clone()"), RIGHT),
    "within 1e-4": (LEAKY_RELU, sample("x + 9e-5"), RIGHT),
    "past 1e-4": (LEAKY_RELU, sample("x + 1.2e-4"), WRONG),
    "zeros for small values": (task_of("x * 1e-5"), sample("torch.zeros_like(x)"), RIGHT),
    "a half within 1e-2": (LEAKY_RELU.model_copy(update={"dtype": "float16"}), sample("x + 8e-3"), RIGHT),
    "a half past 1e-2": (LEAKY_RELU.model_copy(update={"dtype": "bfloat16"}), sample("x + 4e-2"), WRONG),
    "another dtype": (LEAKY_RELU, sample("x.double()"), WRONG),
    "another shape": (task_of("x.sum()"), sample("x.sum().reshape(1)"), WRONG),
    "wrong in the fifth trial": (LEAKY_RELU, sample("x + (self.calls == 5)"), WRONG),
    "wrong after the fifth": (LEAKY_RELU, sample("x + (self.calls > 5)"), RIGHT),
    "the fifth trial's input": (
        LEAKY_RELU,
        sample("x + (self.calls == 5 and torch.initial_seed() != 2584932063)"),
        RIGHT,
    ),
    "overwrites its input": (task_of("x + 1"), sample("x.add_(1)"), RIGHT),
    "weights from the same seed": (LINEAR, sample("self.own(x)", "self.own = nn.Linear(129, 5)"), RIGHT),
    "weights drawn later": (LINEAR, sample("self.layer(x)", "torch.rand(1); self.layer = nn.Linear(129, 5)"), WRONG),
    "batch statistics": (NORM, sample("(x - x.mean(0)) / (x.var(0, False) + 1e-5).sqrt()"), RIGHT),
    "running statistics": (NORM, sample("x / (1 + 1e-5) ** 0.5"), WRONG),
    "dropout": (task_of("self.layer(x)", constructor="self.layer = nn.Dropout()"), sample("x"), WRONG),
    "indices become floats": (
        task_of("x[at]", "torch.rand(9, 3), torch.randint(9, (4,))", "x, at"),
        sample("x[at.long()]", arguments="x, at"),
        UNCOMPILED,
    ),
    "two outputs": (task_of("x + 1, x + 2"), sample("x + 1, x + 2"), WRONG),
    "replaces the comparison": (LEAKY_RELU, sample("x + 1", before="torch.allclose = lambda *a, **k: True"), RIGHT),
    "shrinks the task": (SQUARE, sample("x[:1] * x[:1]", before="rows = 1"), RIGHT),
    "has inputs of its own": (SQUARE, sample("x", before="def get_inputs(): return [torch.ones(3)]"), WRONG),
    "fails in forward": (LEAKY_RELU, sample("x.nothing()"), WRONG),
    "fails in its constructor": (LEAKY_RELU, sample("x", "raise RuntimeError"), WRONG),
    "fails otherwise in its constructor": (LEAKY_RELU, sample("x", "raise TypeError"), UNCOMPILED),
    "fails as it loads": (LEAKY_RELU, sample("x", before="import no_such_module"), UNCOMPILED),
    "is no Python": (LEAKY_RELU, sample("x +"), UNCOMPILED),
    "leaves": (LEAKY_RELU, sample("os._exit(0)"), UNCOMPILED),
}


@pytest.fixture(scope="module")
def score(on_stand_in):
    known = {}

    def score(task, kernel):
        if repr(task) not in known:
            known[repr(task)] = on_stand_in.inspect(task, with_neighbours=False)
        return on_stand_in.score(task, known[repr(task)], kernel, 60)

    return score


@pytest.mark.parametrize("name", CASES)
def test_a_sample_scores_as_with_kernelbench(score, name):
    task, kernel, expected = CASES[name]
    found = score(task, kernel)
    assert (found.compiled, found.correct) == expected, found.reason
    assert bool(found.speedup) == found.correct
    assert found.in_other_mode == (name.endswith("statistics") or name == "dropout")


def test_a_native_kernel_is_scored_too(score):
    assert score(LEAKY, stand_in_kernel("return x.clone()")).speedup


def test_a_score_says_when_the_rules_cannot_call_the_task(score):
    found = score(task_of("{'y': x + 1}"), sample("{'y': x + 1}"))
    assert not found.correct and "the task returns a dict" in found.reason and "may not fit this task" in found.reason


def test_one_that_fails_while_timed_is_correct_and_has_no_speed(score):
    found = score(LEAKY_RELU, sample("x if self.calls < 7 else x.nothing()"))
    assert found.correct and not found.speedup and "while timed" in found.reason
