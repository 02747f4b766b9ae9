"""A bias before a batch norm, or in attention's keys, has a gradient of zero. PyTorch gives its rounding error."""

import pytest
from samples import stand_in_kernel, task_of

TASK = task_of("(y := x + bias) - y.mean(0)", "torch.randn(48, 16), torch.randn(16)", "x, bias").with_backward()
BACKWARD = """
def backward(self, grad_output):
    kernels.launch("idle", grid=1, block=1)
    grad = grad_output - grad_output.mean(0)
    return grad, {}
"""


@pytest.mark.parametrize(
    ("gradient", "status"),
    [("grad.flip(0).sum(0)", "passed"), ("1e-3 * grad[0]", "incorrect")],
)
def test_a_gradient_that_cancels_must_be_small_beside_the_others(verdict_of, gradient, status):
    body = "return (y := x + bias) - y.mean(0)"
    verdict = verdict_of(stand_in_kernel(body, arguments="x, bias", members=BACKWARD.format(gradient)), TASK)
    assert verdict.status == status, verdict.reason
    assert status == "passed" or "The gradient of bias" in verdict.reason
