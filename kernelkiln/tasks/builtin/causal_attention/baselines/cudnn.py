"""The reference, held to one of torch's attention backends."""

import kernelkiln_task
from torch.nn.attention import SDPBackend, sdpa_kernel


class Model(kernelkiln_task.Model):
    @sdpa_kernel(SDPBackend.CUDNN_ATTENTION)
    def forward(self, q, k, v):
        return super().forward(q, k, v)
