import kernelkiln_task
import torch

from kernelkiln.runtime import Kernels

kernels = Kernels("kernel.cu")


class ModelNew(kernelkiln_task.Model):
    def forward(self, x, x_scale):
        one = x_scale.new_ones(())
        product = torch._scaled_mm(x.contiguous(), self.weight.T, one, one, out_dtype=torch.float32)
        y, (rows, cols) = torch.empty_like(product, dtype=torch.bfloat16), product.shape
        scales = x_scale.contiguous(), self.weight_scale
        kernels.launch("scale_rows_and_columns", product, *scales, y, cols, grid=rows, block=512)
        return y
