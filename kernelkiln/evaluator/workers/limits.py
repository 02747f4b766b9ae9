"""Limits on what a confined worker and its descendants use, which the fork server checks while they run."""

import contextlib
import os
from collections import defaultdict
from pathlib import Path

import psutil

from kernelkiln.records import Record

LOG_FILE = "worker.log"
SCRATCH = "scratch"
MB = 2**20


class Limits(Record):
    memory_bytes: int = psutil.virtual_memory().total // 2
    output_bytes: int = 16 * MB
    scratch_bytes: int = 2048 * MB
    processes: int = 128


def find_breaches(watched: dict[int, tuple[Path, Limits]]) -> dict[int, str]:
    """Describes the broken limit of each watched process group that has broken one."""
    sizes = defaultdict(list)
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if (group := os.getpgid(pid)) in watched:
                sizes[group].append(psutil.Process(pid).memory_info().rss)
    breaches = {group: _breach(folder, limits, sizes[group]) for group, (folder, limits) in watched.items()}
    return {group: breach for group, breach in breaches.items() if breach}


def _breach(folder: Path, limits: Limits, resident_bytes: list[int]) -> str | None:
    if len(resident_bytes) > limits.processes:
        return f"started more than {limits.processes} processes"
    if sum(resident_bytes) > limits.memory_bytes:
        return f"used more than {limits.memory_bytes // MB} MB of memory"
    if _size(folder / LOG_FILE) > limits.output_bytes:
        return f"printed more than {limits.output_bytes // MB} MB"
    written = sum(_size(Path(inner, name)) for inner, _, names in os.walk(folder / SCRATCH) for name in names)
    if written > limits.scratch_bytes:
        return f"wrote more than {limits.scratch_bytes // MB} MB of files"
    return None


def _size(file: Path) -> int:
    try:
        return file.lstat().st_size
    except OSError:
        return 0
