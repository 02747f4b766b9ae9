import kernelkiln_task
import torch

from kernelkiln.runtime import Kernels

kernels = Kernels("kernel.cu")


class ModelNew(kernelkiln_task.Model):
    def forward(self, x, experts, gates):
        (tokens, top_k), (count, width, expert_width) = experts.shape, self.down.shape
        in_order, order = experts.flatten().sort()
        ends = torch.searchsorted(in_order, torch.arange(count, device=x.device), right=True, out_int32=True)
        gate_up = torch._grouped_mm(x[order // top_k], self.gate_up.mT, ends)
        hidden, out = x.new_empty(tokens * top_k, expert_width), x.new_empty(tokens, width)
        kernels.launch("swiglu", gate_up, hidden, expert_width, grid=tokens * top_k, block=128)
        y = torch._grouped_mm(hidden, self.down.mT, ends)
        kernels.launch("combine", y, order.argsort(), gates.contiguous(), out, width, top_k, grid=tokens, block=256)
        return out
