import torch

from kernelkiln.runtime import Kernels, tune

kernels = Kernels("kernel.cu")


class ModelNew(torch.nn.Module):
    def forward(self, gate, up):
        gate, up = gate.contiguous(), up.contiguous()
        count = gate.numel()
        packs = count // 8 if gate.data_ptr() % 16 == 0 and up.data_ptr() % 16 == 0 else 0
        threads = tune("threads", 256, 128, 512)
        y = torch.empty_like(gate)
        blocks = -(-max(packs, count - 8 * packs) // threads)
        kernels.launch("swiglu", gate, up, y, packs, count, grid=blocks, block=threads)
        return y
