import kernelkiln_task
import torch

from kernelkiln.runtime import Kernels, philox_state, save_for_backward

kernels = Kernels("kernel.cu")


class ModelNew(kernelkiln_task.Model):
    def forward(self, x, residual):
        x, residual, width = x.contiguous(), residual.contiguous(), x.shape[-1]
        if width % 8:
            raise ValueError("The width must be a multiple of 8.")
        state, rows = philox_state(x.device), x.numel() // width
        y, summed, statistics = torch.empty_like(residual), torch.empty_like(residual), residual.new_empty(rows, 2)
        tensors = x, residual, self.norm.weight, self.norm.bias, state, y, summed, statistics
        kernels.launch("forward", *tensors, width, self.dropout.p, self.norm.eps, grid=rows, block=32)
        save_for_backward(summed=summed, statistics=statistics, state=state)
        return y, summed

    def backward(self, grad_output, summed, statistics, state):
        grad_y, grad_summed = (grad.contiguous() for grad in grad_output)
        grad_x, width = torch.empty_like(summed, dtype=torch.bfloat16), summed.shape[-1]
        grad_residual, products = torch.empty_like(summed), torch.empty_like(summed)
        tensors = grad_y, grad_summed, summed, statistics, self.norm.weight, state, grad_x, grad_residual, products
        kernels.launch("backward", *tensors, width, self.dropout.p, grid=len(statistics), block=32)
        return grad_x, grad_residual, products.view(-1, width).sum(0), grad_y.view(-1, width).sum(0)
