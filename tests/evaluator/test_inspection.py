import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import AFFINE, LEAKY, judge, leaky_task, stand_in_kernel, task_of

from kernelkiln.evaluator import Fault
from kernelkiln.evaluator.inspection.shapes import halve
from kernelkiln.records import Shape, SizeRange, Task

DERIVED = Task(
    name="derived",
    source="""\
import torch

batch = 4096
sides = [1024, 257]
width = sides[0] * sides[1]
padding = 0


class Model(torch.nn.Module):
    def forward(self, x):
        return x.view(batch, width).sum(1)


def get_inputs():
    return [torch.rand(batch, *sides)]


def get_init_inputs():
    return []
""",
)


def facts_of(evaluator, task):
    return evaluator.inspect(task, False).shapes[task.shapes[0].name]


@given(st.integers(0, 2**40))
def test_halving_keeps_what_kernels_choose_their_path_by(size):
    half = halve(size)
    assert size // 4 <= half <= size // 2 + 1
    if size >= 64:
        assert half % math.gcd(size, 32) == 0 and half % 2 == size % 2


def test_costs_count_more_than_matmuls(without_gpu):
    facts = facts_of(without_gpu, task_of("(x @ x.T).relu().sum(1)", "torch.rand(64, 8)"))
    assert (facts.flops, facts.other_flops, facts.peak_bytes) == (2 * 64 * 64 * 8, 2 * 64 * 64, 2 * 4 * 64 * 64)


@pytest.mark.parametrize("layer", ["LSTM(5, 7, 2, bidirectional=True, proj_size=3)", "GRU(5, 7, batch_first=True)"])
def test_a_recurrent_layer_has_its_real_shapes(without_gpu, layer):
    expression = "(lambda y, h: (y, h[-1]))(*self.net(x))"
    facts = facts_of(without_gpu, task_of(expression, "torch.rand(9, 4, 5)", constructor=f"self.net = nn.{layer}"))
    y, state = (net := eval(f"torch.nn.{layer}"))(torch.rand(9, 4, 5))
    assert [output.shape for output in facts.outputs] == [y.shape, state[-1].shape]
    assert facts.flops == 2 * 9 * 4 * sum(weight.numel() for weight in net.parameters() if weight.ndim == 2)


@pytest.mark.parametrize(
    "task",
    [
        task_of(
            "x * self.rate", "torch.rand(2**20, 2**12)", constructor="self.rate = torch.linspace(0, 1, 3)[1].item()"
        ),
        task_of(
            "x + float(self.eps)", "torch.rand(2**20, 2**12)", constructor="self.eps = nn.Buffer(torch.tensor(0.1))"
        ),
        task_of("x / x.max().item()", "torch.rand(9, 2**12, device='cuda')"),
    ],
    ids=["constructor", "scalar buffer", "forward"],
)
def test_a_task_may_read_values(without_gpu, task):
    assert facts_of(without_gpu, task).outputs[0].shape[1] == 2**12


def test_an_index_out_of_range_is_found_without_a_gpu(without_gpu):
    task = task_of("x[rows]", "torch.rand(4, 4), torch.arange(9)", "x, rows")
    with pytest.raises(Fault, match="IndexError"):
        without_gpu.check(task, without_gpu.inspect(task))


def test_the_dtype_casts_weights_and_floating_inputs_only(without_gpu):
    facts = facts_of(without_gpu, AFFINE.model_copy(update={"dtype": "bfloat16"}))
    assert list(map(str, (*facts.inputs, *facts.state.values(), *facts.outputs))) == [
        "x: bfloat16[7, 48]", "power = 2", "bfloat16[48]", "bfloat16[7, 48]", "int64[7]"
    ]  # fmt: skip


def test_a_kernel_is_judged_in_that_dtype(on_stand_in):
    verdict = judge(on_stand_in, stand_in_kernel(), LEAKY.model_copy(update={"dtype": "float16"}))
    assert (verdict.status, verdict.precision) == ("passed", "float16")


def test_a_scale_halves_the_batch_and_leaves_small_shapes_alone(without_gpu):
    shapes = (Shape(name="big", weight=3), Shape(name="tiny", sizes={"batch": 2}, weight=0))
    task = DERIVED.model_copy(update={"scale": 0.25, "shapes": shapes, "ranges": {"batch": SizeRange(min=1, max=4096)}})
    scaled = without_gpu.scale(task)
    assert scaled.shapes == (Shape(name="big with batch=1024", sizes={"batch": 1024}, weight=3), shapes[1])
    assert scaled.ranges["batch"].max == 1024
    assert scaled.as_requested == task and without_gpu.scale(scaled) == scaled


def test_other_sizes_follow_once_the_batch_is_spent(without_gpu):
    (shape,) = without_gpu.scale(DERIVED.model_copy(update={"scale": 2**-15})).shapes
    assert shape.sizes == {"batch": 1, "sides": (256, 129)}


def test_a_task_without_sizes_cannot_be_scaled(without_gpu):
    with pytest.raises(Fault, match=r"does not bring shape default down to a scale of 0\.5"):
        without_gpu.scale(task_of("x + 1").model_copy(update={"scale": 0.5}))


def test_a_task_that_is_too_large_is_refused_with_a_scale_at_which_it_fits(on_stand_in):
    task = leaky_task("rows = 64", "rows = 2**24")
    verdict = judge(on_stand_in, stand_in_kernel(), task)
    assert verdict.status == "bad_task"
    assert verdict.reason == (
        "The task is too large for a GPU of 16 GB: judging it takes about 56 GB. Run it smaller, with --scale 0.0625."
    )
    scaled = on_stand_in.scale(task.model_copy(update={"scale": 0.0625}))
    assert on_stand_in.too_large(scaled, on_stand_in.inspect(scaled, False)) is None


def test_a_reference_that_runs_out_of_memory_is_too_large_and_no_failure_of_the_machine(on_stand_in):
    hungry = task_of("x + 1 if x.is_cuda else exec('raise torch.OutOfMemoryError')")  # inspection passes for a GPU
    assert "too large for a GPU" in judge(on_stand_in, stand_in_kernel(), hungry).reason
    assert judge(on_stand_in, stand_in_kernel()).status == "passed"


def test_a_scaled_verdict_says_so(on_stand_in):
    verdict = judge(on_stand_in, stand_in_kernel(), on_stand_in.scale(LEAKY.model_copy(update={"scale": 0.5})))
    assert "scaled to 0.5" in verdict.marks and "main with rows=32" in verdict.reason
