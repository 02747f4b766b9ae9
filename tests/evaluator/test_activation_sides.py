"""Under autocast, rounding puts some activations on the other side of a ReLU than float64 does."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from samples import judge, stand_in_kernel, task_of

from kernelkiln.numerics.decision import OutputComparison, WrongOutput
from kernelkiln.numerics.tolerance import ErrorLimit

TASK = task_of("(x @ w).relu()", "torch.randn(48, 16), torch.randn(16, 24)", "x, w").with_backward()
BACKWARD = """
def backward(self, grad_output, x, w, output):
    kernels.launch("idle", grid=1, block=1)
    grad = torch.where({}, 0, grad_output).float()
    return grad @ w.T, x.T @ grad
"""


@pytest.mark.parametrize(
    ("is_off", "status"), [("output <= 0", "passed"), ("x @ w <= 0", "passed"), ("output <= 0.2", "incorrect")]
)
def test_a_backward_may_take_either_side_of_a_relu_within_rounding(on_stand_in, is_off, status):
    kernel = stand_in_kernel("return (x @ w).relu()", arguments="x, w", members=BACKWARD.format(is_off))
    task = TASK.model_copy(update={"autocast": "bfloat16", "domains": {"x": "finite", "w": "finite"}})
    verdict = judge(on_stand_in, kernel, task)
    assert verdict.status == status, verdict.reason


@pytest.mark.parametrize(("factor", "is_right"), [(1, True), (1.12, False)])
def test_values_on_the_other_side_do_not_excuse_a_gradient_that_is_off_everywhere(factor, is_right):
    torch.manual_seed(0)
    exact = torch.randn(64, 64, dtype=torch.float64)
    native = (exact + 0.095 * (exact.abs() + 1) * (torch.rand(64, 64) < 0.05)).float()
    reference = SimpleNamespace(
        native=lambda _: [native],
        exact=lambda *_, **__: [exact],
        allowance=lambda output: ErrorLimit(output.dtype, autocast=torch.bfloat16),
    )
    with contextlib.nullcontext() if is_right else pytest.raises(WrongOutput, match="in root mean square"):
        assert OutputComparison(reference, [], [factor * native], is_backward=True).errors()[0] < 0.1
