"""A task's own baselines are checked before they count, and `max-autotune` joins where there is a matmul."""

import pytest
from samples import GAIN, LEAKY, stand_in_kernel, task_of

from kernelkiln.evaluator.pytorch_baselines import BASELINES
from kernelkiln.evaluator.timing.baselines import SHARED
from kernelkiln.records import Timing
from kernelkiln.records.tasks import PYTORCH_BASELINE_NAMES

PYTORCHS = {"eager", "compile", "tuned"}


def baseline(expression, first=""):
    return (
        f"import os, torch\nimport kernelkiln_task as task\nF = torch.nn.functional\n{first}\n"
        f"class Model(task.Model):\n    def forward(self, x):\n        return {expression}\n"
    )


def measured(evaluator, task, **baselines):
    task = task.model_copy(update={"baselines": baselines})
    found = evaluator.baselines(task, evaluator.inspect(task, with_neighbours=False))
    (names,) = {frozenset(shape.timings) for shape in found.shapes.values()}
    return found, names - PYTORCHS, {note.split()[3]: note for note in found.notes}


def test_only_baselines_that_are_right_in_both_passes_count(on_stand_in):
    found, names, notes = measured(
        on_stand_in,
        GAIN,
        spoiling=baseline("x", "torch.compile = torch.Tensor.__mul__ = None\nos.abort()"),
        fused=baseline("torch.addcmul(self.shift * self.gain, x, self.gain)", "assert task.rows == 7"),
        wrong=baseline("x * self.gain"),
        wrong_backward=baseline("(x + self.shift) * (2 * self.gain - self.gain.detach())"),
        missing="import no_such_library",
        empty="from kernelkiln_task import Model",
    )
    assert names == {"fused"}
    assert all(shape.timings["fused"].peak_bytes >= 7 * 48 * 4 for shape in found.shapes.values())
    assert "The task's baseline wrong is left out. At shape default: The output is wrong" in notes["wrong"]
    assert "The gradient of self.gain" in notes["wrong_backward"] and "killed by SIGABRT" in notes["spoiling"]
    assert "No module named 'no_such_library'" in notes["missing"] and "must define Model" in notes["empty"]


def test_a_baseline_with_masks_of_its_own_is_checked_without_dropout_and_by_its_rate(on_stand_in):
    task = task_of("nn.functional.dropout(x, 0.2, self.training) + 1").model_copy(update={"training": True})
    own = "(x * (torch.rand_like(x) >= {0}) / (1 - {0}) if self.training else x) + {1}"
    variants = {"right": (0.2, 1), "lazy": (0, 1), "eager_to_drop": (0.5, 1), "wrong": (0.2, 2)}
    _, names, notes = measured(on_stand_in, task, **{name: baseline(own.format(*it)) for name, it in variants.items()})
    assert names == {"right"}
    assert "moved 0.00 times as far" in notes["lazy"] and "with dropout on" in notes["eager_to_drop"]
    assert "in eval mode" in notes["wrong"] and "philox" not in notes["wrong"]


@pytest.mark.parametrize("source", [baseline("F.leaky_relu(x, 0.1)"), "import no_such_library"], ids=["here", "gone"])
def test_a_kernel_is_confirmed_against_the_tasks_baseline_even_where_that_no_longer_runs(on_stand_in, source):
    task, kernel = LEAKY.model_copy(update={"baselines": {"library": source}}), stand_in_kernel()
    facts = on_stand_in.inspect(task, with_neighbours=False)
    found = on_stand_in.baselines(LEAKY, facts)
    timings = found.shapes["main"].timings | {"library": Timing(samples_us=(1, 1), wall_us=1, peak_bytes=7)}
    found = found.model_copy(update={"shapes": {"main": found.shapes["main"].model_copy(update={"timings": timings})}})
    first = on_stand_in.evaluate(task, facts, kernel, 60, found)
    (result,) = on_stand_in.confirm(task, facts, [(kernel, first)], 60, found)[0].results
    assert result.baselines_us["library"] == 1 and result.baselines_peak_bytes["library"] == 7
    assert result.timing.peak_bytes == first.results[0].timing.peak_bytes > 0


@pytest.mark.parametrize("machine", ["on_stand_in", pytest.param("on_gpu", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_a_matmul_gets_max_autotune_and_baselines_run_under_the_tasks_autocast(request, machine):
    task = task_of("x @ x.T", "torch.rand(16, 16)").model_copy(update={"autocast": "bfloat16"})
    found, names, _ = measured(request.getfixturevalue(machine), task, linear=baseline("F.linear(x, x)"))
    assert names == {"max-autotune", "linear"} and set(found.notes) <= {SHARED}
    assert all(timing.peak_bytes >= 16 * 16 * 2 for timing in found.shapes["default"].timings.values())


def test_no_baseline_of_a_task_can_take_the_name_of_one_of_pytorchs():
    assert tuple(BASELINES) == PYTORCH_BASELINE_NAMES


def test_a_baseline_may_use_torch_compile_though_its_file_is_run_again_for_each_shape(on_stand_in):
    compiled = "@torch._dynamo.optimize('eager')\ndef leaky(x):\n    return F.leaky_relu(x, 0.1)"
    _, names, notes = measured(on_stand_in, LEAKY, compiled=baseline("leaky(x)", compiled))
    assert names == {"compiled"}, notes
