"""What the reference writes in place is a result."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import judge, stand_in_kernel, task_of

from kernelkiln.numerics.unspecified_results import PerturbUndefined

AVERAGE = "self.register_buffer('mean', torch.zeros(129))"
UPDATE = "self.mean.lerp_(x.mean(0), 0.1)"
WEIGHT = "self.w = torch.nn.Parameter(torch.rand(129))"
STEP = "self.w.data.sub_(3e-6 * x[0])"
CACHE = "self.cache = torch.zeros(999, 129); self.register_buffer('at', torch.tensor([0]), persistent=False)"
APPEND = "self.cache.index_copy_(0, self.at % 999, x[:1])"
NORM = "self.norm = torch.nn.BatchNorm1d(129).train()"
# A constructor, what the reference does before it returns 2 x, what the kernel does, and any refusal's phrase.
CASES = {
    "input": ("pass", "x[3].zero_()", "x[3] = 0", None),
    "input left alone": ("pass", "x[3].zero_()", "x = x.clone(); x[3] = 0", "The updated x is as it was before"),
    "buffer": (AVERAGE, UPDATE, "self.mean.mul_(0.9).add_(0.1 * x.mean(0))", None),
    "buffer that is rebound": (AVERAGE, "setattr(self, 'mean', self.mean.lerp(x.mean(0), 0.1))", UPDATE, None),
    "buffer left alone": (AVERAGE, UPDATE, "pass", "The updated self.mean is as it was before"),
    "buffer from its first value": (
        AVERAGE, UPDATE,
        "self.first = getattr(self, 'first', self.mean.clone())\nself.mean.copy_(self.first.lerp(x.mean(0), 0.1))",
        "on call 2 in a row",
    ),
    "tiny step": (WEIGHT, STEP, "self.w.add_(x[0], alpha=-3e-6)", None),
    "tiny step left out": (WEIGHT, STEP, "pass", "The updated self.w is as it was before"),
    "tiny step the wrong way": (WEIGHT, STEP, "self.w.add_(x[0], alpha=3e-6)", "of the change that the reference"),
    "cache": (CACHE, f"{APPEND}, self.at.add_(1)", f"{APPEND}\nself.at += 1", None),
    "cache's first slot": (
        CACHE, f"{APPEND}, self.at.add_(1)", "self.cache[0] = x[0]\nself.at += 1", "The updated self.cache is wrong",
    ),
}  # fmt: skip


def pair(constructor, reference, body, inputs="torch.randn(64, 129)", arguments="x"):
    members = f"def __init__(self):\n    super().__init__()\n    {constructor}\n"
    task = task_of(f"({reference}, 2 * x)[-1]", inputs, arguments, constructor)
    return stand_in_kernel(f"{body}\nreturn 2 * x", members=members, arguments=arguments), task


@pytest.mark.parametrize("name", CASES)
def test_in_place_writes_are_checked(verdict_of, name):
    *parts, phrase = CASES[name]
    verdict = verdict_of(*pair(*parts))
    assert verdict.status == ("incorrect" if phrase else "passed"), verdict.reason
    assert (phrase or "") in verdict.reason


def test_running_statistics_count_in_training(verdict_of, without_gpu):
    kernel, task = pair(NORM, "self.norm(x)", "self.norm.num_batches_tracked += 1")
    task = task.model_copy(update={"training": True})
    names = ["self.norm.running_mean", "self.norm.running_var", "self.norm.num_batches_tracked"]
    assert list(without_gpu.inspect(task).shapes["default"].writes) == names
    assert "The updated self.norm.running_mean is as it was" in verdict_of(kernel, task).reason


def test_an_output_may_depend_on_the_state(verdict_of):
    kernel, _ = pair(AVERAGE, UPDATE, f"return x - {UPDATE}")
    assert verdict_of(kernel, task_of(f"x - {UPDATE}", constructor=AVERAGE)).status == "passed"


@pytest.mark.gpu
def test_the_baselines_of_a_module_with_state_are_timed(on_gpu):
    verdict = judge(on_gpu, *pair(*CASES["cache"][:3]))
    assert set(verdict.results[0].baselines_us) == {"eager", "compile", "tuned"}, verdict.notes


def test_a_module_without_the_state_is_told_so(verdict_of):
    verdict = verdict_of(stand_in_kernel("return 2 * x"), pair(AVERAGE, UPDATE, "")[1])
    assert "The reference updates self.mean, a float32[129], and ModelNew has no such tensor" in verdict.reason


@pytest.mark.parametrize(
    ("body", "status"), [("cache[at.flip(0)] = x.flip(0)", "passed"), ("cache[at] = -x", "incorrect")]
)
def test_any_of_several_writes_to_one_slot_may_win(verdict_of, body, status):
    inputs = "torch.randn(9, 5), torch.empty(30, 5).fill_(torch.nan), torch.randint(30, (9,))"
    verdict = verdict_of(*pair("pass", "cache.index_copy_(0, at, x)", body, inputs, "x, cache, at"))
    assert verdict.status == status, verdict.reason


VALUES = st.sampled_from([math.inf, -math.inf, 0.0, 1.0, 2.0, 3.0, 1000.0, 1000.001])
SCATTERS = {
    "index_put": lambda into, at, values: into.index_put((at,), values),
    "index_copy": lambda into, at, values: into.index_copy_(0, at, values),
    "scatter": lambda into, at, values: into.scatter(0, at, values),
}


@given(st.lists(st.tuples(st.integers(0, 3), VALUES), min_size=1, max_size=8), st.sampled_from(list(SCATTERS)))
def test_exactly_the_slots_that_get_different_values_are_undefined(writes, name):
    at, values = map(torch.tensor, zip(*writes, strict=True))
    plain = SCATTERS[name](torch.zeros(4), at, values)
    with PerturbUndefined():
        changed = SCATTERS[name](torch.zeros(4), at, values) != plain
    assert changed.tolist() == [len({value for place, value in writes if place == slot}) > 1 for slot in range(4)]


def test_state_that_grows_is_the_tasks_fault(without_gpu):
    _, task = pair(AVERAGE, "setattr(self, 'mean', torch.cat([self.mean, x[0]]))", "")
    with pytest.raises(Exception, match=r"changes the shape or dtype of self\.mean"):
        without_gpu.inspect(task)
