"""Makes CUDA source fit for a host compiler, where no macro can, and reads what that compiler still lacks."""

import re

from kernelkiln.runtime.headers import LIBCUDACXX

BEYOND_HEADERS = {
    "mma.h": "tensor cores",
    "cooperative_groups.h": "cooperative groups",
    "cooperative_groups/reduce.h": "cooperative groups",
    "cuda_pipeline.h": "asynchronous copies",
    "cuda_fp8.h": "float8",
}
# device.h has declared all that the empty ones would. Those beyond it are there for a source that never uses them.
STAND_INS = {
    **dict.fromkeys(("cuda_fp16.h", "cuda_bf16.h"), "#include <halves.h>\n"),
    **dict.fromkeys(("cuda.h", "cuda_runtime.h", "cuda_runtime_api.h", "device_launch_parameters.h"), ""),
    **dict.fromkeys(("vector_types.h", "vector_functions.h", "assert.h", "cassert"), ""),
    **dict.fromkeys(BEYOND_HEADERS, "namespace nvcuda::wmma {}\nnamespace cooperative_groups {}\n"),
    **{
        f"cuda/std/{name}": f"#include <{name}>\nnamespace cuda {{ namespace std = ::std; }}\n"
        for name in (*LIBCUDACXX, "algorithm")
    },
}
BEYOND_NAMES = {"cub/": "CUB", "CUtensorMap": "TMA", "__cluster": "clusters"}
MAX_PROBLEM_CHARACTERS = 160

COMMENT_OR_STRING = re.compile(r'//.*|/\*[\s\S]*?\*/|("(?:\\.|[^"\\\n])*")')
INLINE_PTX = re.compile(r"\b(?:asm|__asm__)\s*(?:volatile|__volatile__)?\s*\(")
DYNAMIC_SHARED = re.compile(r"\b(?:extern\b([^;{}#]*?)__shared__|__shared__\s+extern\b)([^;=]*?\[\s*\][^;]*);")
ALIGNMENT = r"\b(?:__align__|alignas)\s*\((?:[^()]|\([^()]*\))*\)"
# These are other types of the same width for NVRTC.
OWN_TYPEDEF = re.compile(r"\btypedef[\w \t]+\b(?:u?int(?:8|16|32|64|ptr)_t|size_t)[ \t]*;")


def translate(text: str) -> str:
    """Lines keep their numbers."""

    def lines_of(found: re.Match[str]) -> str:
        return "\n" * found[0].count("\n")

    def as_pointers(found: re.Match[str]) -> str:
        declared = re.sub(ALIGNMENT, "", f"{found[1] or ''} {found[2]}")
        pointers = re.sub(r"(\w+)\s*\[\s*\]((?:\s*\[[^]]+\])*)", r"(*const \1)\2 = kiln::DynamicShared()", declared)
        return f"static {' '.join(pointers.split())};{lines_of(found)}"

    text = COMMENT_OR_STRING.sub(lambda found: found[1] or f" {lines_of(found)}", text)
    text = INLINE_PTX.sub(lambda found: f"KILN_PTX({lines_of(found)}", OWN_TYPEDEF.sub("", text))
    text = DYNAMIC_SHARED.sub(as_pointers, text)
    return re.sub(rf"(__shared__\s+){ALIGNMENT}", r"\1", text)  # each is aligned for anything already


def has_early_return(text: str) -> bool:
    return bool(re.search(r"\breturn\s*;", text))


def what_is_lacking(log: str, text: str) -> str:
    first = next((line for line in log.splitlines() if re.search("error|undefined reference", line)), log)
    features = [name for sign, name in BEYOND_NAMES.items() if sign in first]
    features += [name for header, name in BEYOND_HEADERS.items() if re.search(rf'[<"]{header}[>"]', text)]
    if features:
        return features[0]
    place = re.search(r"([^/\s]+\.cu):(\d+)", first)
    where = f" ({place[1]}, line {place[2]})" if place else ""
    if name := re.search(r"'(\w+)' (?:was not declared|does not name|has not been)|(\S+): No such file", first):
        return f"{name[1] or name[2]}{where}"
    return f'code of which g++ says "{first.rpartition("error: ")[2][:MAX_PROBLEM_CHARACTERS]}"{where}'
