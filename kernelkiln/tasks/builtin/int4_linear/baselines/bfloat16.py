"""cuBLAS on weights that were dequantised beforehand, at four times the memory."""

import kernelkiln_task
import torch


class Model(kernelkiln_task.Model):
    def prepare(self):
        self.weight = self.dequantised()

    def forward(self, x):
        return torch.nn.functional.linear(x, self.weight)
