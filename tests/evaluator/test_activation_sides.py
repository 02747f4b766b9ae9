"""Under autocast, rounding puts some activations on the other side of a ReLU than float64 does."""

import pytest
from samples import judge, stand_in_kernel, task_of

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
