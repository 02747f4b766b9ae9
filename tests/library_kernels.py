"""Names the instantiations of tests/runtime/library's kernels that are both compiled and run."""

from typing import NamedTuple

import torch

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
