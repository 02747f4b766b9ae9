"""Finds an nvcc that compiles CUDA Tile C++. torch's own CUDA packages are older, so it is installed apart."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from .errors import TileCompilerError

VARIABLE = "KERNELKILN_NVCC"
FIRST_VERSION = (13, 3)
WHEELS = "cuda-toolkit[nvcc,tileiras,cccl,cudart]==13.4.3"
OWN_FOLDER, IN_WHEELS = "share/kernelkiln/nvcc", "nvidia/cu13/bin/nvcc"


@dataclass(frozen=True)
class Nvcc:
    program: Path
    version: str


def install_command() -> str:
    in_venv = sys.prefix != sys.base_prefix
    folder = _prefixes()[0 if in_venv else -1] / OWN_FOLDER
    return shlex.join([sys.executable, "-m", "pip", "install", "--upgrade", "--target", str(folder), WHEELS])


@functools.cache
def find_nvcc() -> Nvcc:
    wanted = f"nvcc {'.'.join(map(str, FIRST_VERSION))} or newer with tileiras"
    if named := os.environ.get(VARIABLE):
        programs, why, remedy = [named], f"{VARIABLE} names {named}, which is not {wanted}.", ""
    else:
        homes = filter(None, (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"))
        installed = (str(prefix / OWN_FOLDER / IN_WHEELS) for prefix in _prefixes())
        programs = [*installed, "nvcc", *(f"{home}/bin/nvcc" for home in homes)]
        why, remedy = f"there is no {wanted}.", f"Install it with: {install_command()}"
    for program in filter(None, map(shutil.which, programs)):
        if version := _version(Path(program)):
            return Nvcc(Path(program), version)
    raise TileCompilerError(why, remedy)


def _prefixes() -> list[Path]:
    return [Path(sys.prefix), Path("~/.local").expanduser()]


def _version(program: Path) -> str | None:
    """Gives nvcc's version, or None if it does not run, is too old or has no tileiras."""
    try:
        banner = subprocess.run([program, "--version"], capture_output=True, text=True, errors="replace").stdout
    except OSError:
        return None
    found = re.search(r"\bV((\d+)\.(\d+)[.\d]*)", banner)
    has_assembler = program.resolve().with_name("tileiras").exists() or shutil.which("tileiras")
    return found[1] if found and has_assembler and (int(found[2]), int(found[3])) >= FIRST_VERSION else None
