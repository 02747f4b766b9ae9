"""Reads a task folder's baselines/, which holds further implementations for kernels to beat."""

import re
from pathlib import Path

from kernelkiln.errors import InputError
from kernelkiln.records import BASELINE_NAME, LAUNCHER_FILE, PYTORCH_BASELINE_NAMES
from kernelkiln.tasks.source import parse_source
from kernelkiln.tasks.text import file_named_like, names_in, read_code, refuse_link_out_of

BASELINES_FOLDER = "baselines"
# Each is checked and timed at every shape before the first request.
MAX_BASELINES = 16
# Where the system hides suffixes, an editor may have added one.
PYTHON_FILE = re.compile(r"(.*?)\.py(?:\.py|\.txt)*\s*$", re.IGNORECASE)


def read_baselines(task_folder: Path) -> dict[str, str]:
    """Gives each baseline's source by its file's stem. Names that start with a dot or an underscore are skipped."""
    folder = file_named_like(task_folder / BASELINES_FOLDER)
    entries = [folder / name for name in names_in(folder) if name[0] not in "._"]
    for entry in entries:
        if entry.suffix.lower() == ".cu" or (entry / LAUNCHER_FILE).is_file():
            raise InputError(f"{entry} is not a baseline, which is one Python file. A CUDA kernel goes in seeds/.")
    files = [entry for entry in entries if PYTHON_FILE.fullmatch(entry.name)]
    if len(files) > MAX_BASELINES:
        raise InputError(f"{folder} holds {len(files)} baselines, and the limit is {MAX_BASELINES}.")
    baselines: dict[str, str] = {}
    for file in files:
        if (name := _name_of(file)).lower() in map(str.lower, baselines):
            raise InputError(f"Two files in {folder} give a baseline the name {name}. Rename or remove one.")
        refuse_link_out_of(task_folder, file)
        baselines[name] = read_code(file)
        if not parse_source(baselines[name], file).body:
            raise InputError(f"{file} holds no code. Write the baseline in it, or remove it.")
    return baselines


def _name_of(file: Path) -> str:
    name = PYTHON_FILE.sub(r"\1", file.name)
    if name.lower().replace("_", "-") in PYTORCH_BASELINE_NAMES:
        taken = ", ".join(PYTORCH_BASELINE_NAMES)
        raise InputError(f"{file} has the name of one of PyTorch's own baselines ({taken}). Rename it.")
    if not re.fullmatch(BASELINE_NAME, name):
        raise InputError(
            f"{file} cannot name a baseline. Use up to 40 letters, digits, underscores, hyphens, dots and plus signs."
        )
    return name
