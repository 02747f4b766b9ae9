import kernelkiln_task

from kernelkiln.runtime import Kernels

kernels = Kernels("kernel.cu")
WARPS = 8


class ModelNew(kernelkiln_task.Model):
    def forward(self, x):
        x, (rows, width), (features, groups) = x.contiguous(), x.shape, self.scales.shape
        y, step = x.new_empty(rows, features), 1 if rows == 1 else 4
        tensors, sizes = (x, self.qweight, self.scales, self.zeros, y), (rows, features, width // 8, groups)
        grid = -(-features // WARPS), -(-rows // step)
        kernels.launch(f"int4_linear<{step}>", *tensors, *sizes, grid=grid, block=32 * WARPS)
        return y
