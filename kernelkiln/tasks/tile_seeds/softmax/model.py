import torch

from kernelkiln.runtime import Kernels, tune

kernels = Kernels("kernel.cu")

TYPES = {torch.float32: "float", torch.bfloat16: "__nv_bfloat16"}
# Past this width, a row no longer fits in a block's registers.
MAX_ONE_PASS = 8192
# A chunk's columns are counted in 32 bits, and the last may reach past the row.
MAX_COLS = 2**31 - 2**15


def launch(name, *inputs):
    inputs = [tensor.contiguous() for tensor in inputs]
    first, output = inputs[0], torch.empty_like(inputs[0])
    rows, cols = first.shape
    if first.dtype not in TYPES or cols > MAX_COLS:
        raise ValueError(f"this kernel takes float32 or bfloat16 rows of up to {MAX_COLS} values")
    if cols <= MAX_ONE_PASS:
        kernel, width = f"{name}_one_pass", 1 << max(cols - 1, 0).bit_length()
    else:
        kernel, width = f"{name}_online", tune(f"{name}_chunk", 4096, 8192, 2048)
    is_aligned = cols * first.element_size() % 16 == 0 and all(tensor.data_ptr() % 16 == 0 for tensor in inputs)
    kernels.launch(f"{kernel}<{TYPES[first.dtype]}, {width}, {int(is_aligned)}>", *inputs, output, cols, grid=rows)
    return output


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return launch("softmax", x)

    def backward(self, grad_output, output):
        return launch("softmax_backward", grad_output, output)
