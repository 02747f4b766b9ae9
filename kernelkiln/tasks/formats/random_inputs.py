"""What a workload's "random" input is. As in SOL-ExecBench, its name says what values make sense."""

import re

from kernelkiln.errors import InputError
from kernelkiln.records import Domain

FLOATING = ("float64", "float32", "float16", "bfloat16")
EIGHT_BIT = ("float8_e4m3fn", "float8_e5m2")
INTEGER_ENDS = {"int8": 128, "int16": 1024, "int32": 1024, "int64": 1024}

# The first whose name and least rank fit. Gains and biases stay random, or a kernel could ignore them.
BY_NAME: tuple[tuple[str, int, str, Domain], ...] = (
    (r"(attention|causal)_mask", 2, "torch.full({shape}, torch.finfo({dtype}).min, dtype={dtype}).triu(1)", "as_given"),
    (r".+_mask", 0, "torch.randint(0, 2, {shape})", "as_given"),
    (r"(rope_)?cos(_cached)?", 0, "torch.randn({shape}).cos()", "real"),
    (r"(rope_)?sin(_cached)?", 0, "torch.randn({shape}).sin()", "real"),
    (r"(.+_)?(r?std|var|variance)\d*", 0, "(torch.randn({shape}).abs() + 0.1)", "positive"),
    (r"A_cumsum", 1, "(-0.1 * torch.rand({shape})).cumsum(-1)", "as_given"),
    (r"A_log|g", 0, "(-1 - 4 * torch.rand({shape}))", "as_given"),
    (r"(attn|attention|routing)_weights|probs", 1, "torch.randn({shape}).softmax(-1)", "as_given"),
    (r"(weight|.+_(weights?|projs?|weight_matrix))\d*", 2, "(torch.randn({shape}) / ({last}) ** 0.5)", "real"),
)


def random_input(name: str, sides: list[str], dtype: str, where: str) -> tuple[str, Domain]:
    """Its source, and how the judge may vary it."""
    shape, kind = f"[{', '.join(sides)}]", f"torch.{dtype}"
    if dtype == "bool":
        return f"torch.rand({shape}) < 0.5", "real"
    if end := INTEGER_ENDS.get(dtype):
        return f"torch.randint({-end}, {end}, {shape}, dtype={kind})", "real"
    if dtype in EIGHT_BIT:
        return f"torch.randn({shape}).clamp(-2, 2).to({kind})", "real"
    if dtype not in FLOATING:
        known = ", ".join((*FLOATING, *EIGHT_BIT, *INTEGER_ENDS, "bool"))
        raise InputError(f"{where}: random inputs of dtype {dtype} are not supported, only of {known}.")
    for pattern, least_rank, expression, domain in BY_NAME:
        if (
            re.fullmatch(pattern, name)
            and len(sides) >= least_rank
            and ("triu" not in expression or sides[-1] == sides[-2])
        ):
            return expression.format(shape=shape, dtype=kind, last="".join(sides[-1:])) + f".to({kind})", domain
    return f"torch.randn({shape}, dtype={kind})", "real"
