"""Supplies the standard headers that NVRTC lacks, and advice for those that device code cannot have."""

import re

# These headers forward to libcu++'s of the same name, and the prelude makes their names visible in std::.
LIBCUDACXX = (
    "array", "bit", "cassert", "cfloat", "climits", "cmath", "complex", "concepts", "cstddef", "cstdint",
    "cstdlib", "cstring", "functional", "initializer_list", "limits", "numeric", "tuple", "type_traits",
    "utility",
)  # fmt: skip

# NVRTC and the prelude already declare all that device code can use of these.
ALREADY_DECLARED = (
    "assert.h", "cstdio", "float.h", "inttypes.h", "limits.h", "math.h", "stdbool.h", "stddef.h", "stdint.h",
    "stdio.h", "stdlib.h", "string.h",
)  # fmt: skip

STAND_INS = {
    **{name: f"#include <cuda/std/{name}>\n" for name in LIBCUDACXX},
    **dict.fromkeys(ALREADY_DECLARED, "\n"),
    "algorithm": "#include <kernelkiln_algorithm.h>\n",
}

HOST_ONLY = "kernel.cu holds device code only: remove it, and allocate and launch from model.py"
ADVICE = (
    (r"cub/cub\.cuh|cub/device/.*", "include the block or warp header, such as <cub/block/block_reduce.cuh>"),
    (r"(torch|ATen|c10|pybind11)/.*|iostream|vector|string|stdexcept|cublas.*|cudnn.*", HOST_ONLY),
)


def unusable_headers(source: str) -> list[str]:
    """Gives a line of advice for each header in the source that is known not to compile."""
    included = re.findall(r'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]+)[>"]', source, re.MULTILINE)
    return [
        f"<{header}> is not available: {advice}."
        for header in included
        for pattern, advice in ADVICE
        if re.fullmatch(pattern, header)
    ]
