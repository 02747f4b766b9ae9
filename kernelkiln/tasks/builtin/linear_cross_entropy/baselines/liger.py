"""Liger's fused linear cross entropy, without autograd around it. It needs `pip install liger-kernel`."""

import kernelkiln_task
from liger_kernel.ops.fused_linear_cross_entropy import fused_linear_cross_entropy_forward


class Model(kernelkiln_task.Model):
    def forward(self, x, targets):
        loss, *_, grad_x, grad_weight, _ = fused_linear_cross_entropy_forward(
            x.detach().requires_grad_(), self.weight.detach().requires_grad_(), targets
        )
        return loss, grad_x, grad_weight
