"""Names the instantiations of tests/runtime/library's kernels that are both compiled and run."""

from typing import NamedTuple

import torch
from samples import kernel

TYPES = {
    torch.float16: "__half",
    torch.bfloat16: "__nv_bfloat16",
    torch.float8_e4m3fn: "__nv_fp8_e4m3",
    torch.float32: "float",
}


class Product(NamedTuple):
    dtype: torch.dtype = torch.bfloat16
    n: int = 64
    swizzle: int = 128
    a: str = "K_MAJOR"
    b: str = "K_MAJOR"


PRODUCTS = [
    *(Product(n=n, a="REGISTERS" if n % 32 else "K_MAJOR") for n in (8, *range(16, 257, 16))),
    *(Product(dtype, a=a) for dtype in TYPES if dtype != torch.bfloat16 for a in ("K_MAJOR", "REGISTERS")),
    *(Product(swizzle=swizzle) for swizzle in (32, 64)),
    *(Product(n=128, swizzle=swizzle, a="MN_MAJOR", b="MN_MAJOR") for swizzle in (32, 64, 128)),
    Product(a="MN_MAJOR"),
    Product(n=256, a="REGISTERS", b="MN_MAJOR"),
]


def product_name(product):
    return f"product<{TYPES[product.dtype]}, {product.n}, {product.swizzle}, {product.a}, {product.b}>"


DEPENDENT_CUDA = """
#include <kernelkiln_grid.h>

template <bool WAITS_FIRST> __global__ void leaky(const float* x, float* y, int count, float slope, int* counter) {
    int i = min(int(blockIdx.x * blockDim.x + threadIdx.x), count - 1);
    kiln::let_next_kernel_start();
    if (WAITS_FIRST) kiln::wait_for_previous_kernel();
    float value = *static_cast<const volatile float*>(x + i);
    kiln::wait_for_previous_kernel();
    y[i] = value > 0.f ? value : slope * value;
    if (kiln::is_last_block(counter, gridDim.x) && *static_cast<volatile int*>(counter)) y[0] = NAN;
}
"""
DEPENDENT_BODY = """
x = x.contiguous()
between, y, count = torch.empty_like(x), torch.empty_like(x), x.numel()
grid = dict(grid=count // 256 + 1, block=256)
kernels.launch("leaky<{}>", x, between, count, 1.0, kernels.workspace(1), **grid, dependent={})
kernels.launch("leaky<{}>", between, y, count, 0.1, kernels.workspace(1), **grid, dependent=True)
return y
"""


def dependent_kernel(first_waits=1, first_is_dependent=True, second_waits=1):
    """A kernel for the task LEAKY, of two launches that use a workspace."""
    return kernel(DEPENDENT_BODY.format(first_waits, first_is_dependent, second_waits), DEPENDENT_CUDA)
