import torch

from kernelkiln.runtime import Kernels, TensorMap, device_facts, tune

kernels = Kernels("kernel.cu")


class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        out = a.new_empty(len(a), len(b))
        n, stages = tune("tile", (256, 4), (128, 6))
        maps = [TensorMap(x, (height, 64), swizzle=128) for x, height in ((a, 128), (b, n), (out, 64))]
        rows, columns, k_tiles = -(-len(a) // 128), -(-len(b) // n), -(-a.shape[1] // 64)
        shared = stages * ((128 + n) * 128 + 16) + 4 * 64 * 128 + 1024
        grid = min(rows * columns, device_facts().sm_count)
        kernels.launch(f"matmul<{n}, {stages}>", *maps, rows, columns, k_tiles, grid=grid, block=384, shared=shared)
        return out
