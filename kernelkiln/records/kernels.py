"""Defines a kernel: its files, its form and its language."""

import hashlib
import re
from typing import Literal

from kernelkiln.records.base import Record
from kernelkiln.records.tasks import Shape

CUDA_FILE = "kernel.cu"
LAUNCHER_FILE = "model.py"
BACKWARD_METHOD = re.compile(r"^[ \t]+def backward\(\s*self\b", re.MULTILINE)
AUTOGRAD_FUNCTION = re.compile(r"^[ \t]+def backward\(|^[^#\n]*\bregister_autograd\(", re.MULTILINE)
PYBIND_FUNCTION = re.compile(r'\.def\(\s*"(\w+)"')
CUDA_COMMENTS = re.compile(r"//.*|/\*[\s\S]*?(?:\*/|\Z)")
USES_TRITON = re.compile(r"^[ \t]*@(?:triton\.)?jit\b", re.MULTILINE)

Language = Literal["cuda", "tile", "load_inline", "triton"]
"""The native form in plain CUDA C++ or CUDA Tile C++; or one file, with an extension of torch or with Triton."""
NATIVE_LANGUAGES = ("cuda", "tile")


def language_of(cuda: str) -> Language:
    """Tells CUDA Tile C++ from plain CUDA C++, by the same rule as the runtime's `Source.is_tile`."""
    return "tile" if "__tile_global__" in cuda and "__tile_global__" in CUDA_COMMENTS.sub("", cuda) else "cuda"


class Kernel(Record):
    form: Literal["native", "module", "pybind"] = "native"
    """A module is one ModelNew file, with `load_inline` or Triton. Pybind is one CUDA file with a `forward`."""
    files: dict[str, str]

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(sorted(self.files.items())).encode()).hexdigest()

    @property
    def cuda_digest(self) -> str:
        return hashlib.sha256(self.files.get(CUDA_FILE, "").encode(errors="replace")).hexdigest()

    @property
    def language(self) -> Language:
        if self.form == "native":
            return language_of(self.files.get(CUDA_FILE, ""))
        uses_triton = self.form == "module" and USES_TRITON.search(self.files.get(LAUNCHER_FILE, ""))
        return "triton" if uses_triton else "load_inline"

    @property
    def backward(self) -> Literal["method", "autograd"] | None:
        """How its gradients are computed: by `ModelNew.backward`, or by running `forward` under torch's autograd."""
        if self.form == "pybind":
            return "autograd" if "backward" in PYBIND_FUNCTION.findall(self.files[CUDA_FILE]) else None
        launcher = self.files.get(LAUNCHER_FILE, "")
        if BACKWARD_METHOD.search(launcher):
            return "method"
        return "autograd" if AUTOGRAD_FUNCTION.search(launcher) else None

    @property
    def has_forward(self) -> bool:
        """Whether the kernel has a forward pass. A pybind file may hold a backward alone."""
        is_pybind = self.form == "pybind"
        return not (is_pybind and self.backward) or "forward" in PYBIND_FUNCTION.findall(self.files[CUDA_FILE])

    def works_at(self, shape: Shape) -> bool:
        """Whether the kernel implements this shape's pass, forward or backward. If not, PyTorch does that pass."""
        return bool(self.backward) if shape.backward else self.has_forward


class Seed(Record):
    name: str
    kernel: Kernel
