"""Shadows torch's umbrella headers with the few that a source uses. Parsing them is most of a stock build."""

import re
from pathlib import Path

LIGHT_HEADER = Path(__file__).with_name("light_torch.h")
SHADOWED = ("torch/extension.h", "torch/torch.h", "torch/all.h", "torch/types.h", "ATen/ATen.h")
# With these, torch::'s functions and at::'s would both compile and differ.
NEEDS_REAL_HEADERS = re.compile(r"requires_grad|\btensor\s*\(")
BINDS = re.compile(r"PYBIND11|\bpy(bind11)?::")
# Brings pybind11, the casters for tensors, and wrap_pybind_function.
BINDING = "#include <torch/csrc/Exceptions.h>\n"


def write_light_headers(folder: Path, torch_include: Path, host_text: str, cuda_text: str) -> bool:
    """False if they would not do for this source."""
    text = f"{host_text}\n{cuda_text}"
    if NEEDS_REAL_HEADERS.search(text):
        return False
    called = sorted(set(re.findall(r"\b(?:torch|at)::(\w+)", text)))
    needs = [f"ATen/ops/{name}.h" for name in called if (torch_include / f"ATen/ops/{name}.h").is_file()]
    needs += ["torch/library.h"] * ("TORCH_LIBRARY" in text)
    light = f'#include "{LIGHT_HEADER.name}"\n'
    binding = BINDING if BINDS.search(cuda_text) else f"#ifndef __CUDACC__\n{BINDING}#endif\n"
    files = {
        **dict.fromkeys(SHADOWED, light),
        "torch/extension.h": light + binding,
        LIGHT_HEADER.name: LIGHT_HEADER.read_text(encoding="utf-8"),
        "light_torch_needs.h": "".join(f"#include <{header}>\n" for header in needs),
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content, encoding="utf-8")
    return True
