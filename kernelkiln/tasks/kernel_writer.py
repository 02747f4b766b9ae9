"""Writes a kernel as a folder that `read_kernel` reads back."""

import contextlib
import os
import secrets
import shutil
from pathlib import Path

from kernelkiln.errors import InputError
from kernelkiln.records import Kernel
from kernelkiln.tasks.kernel_reader import NATIVE_FILES


def check_kernel_folder(folder: Path, overwrite: bool) -> None:
    """Raises InputError if a kernel cannot be written to `folder`, or would replace a file without `overwrite`."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise InputError(f"Cannot write a kernel to {folder}: {nearest} is not a folder that you can write in.")
    for file in (folder / name for name in NATIVE_FILES):
        if file.is_dir():
            raise InputError(f"Cannot write a kernel to {folder}: {file} is a folder.")
        if os.path.lexists(file) and not overwrite:
            raise InputError(f"{file} exists, and is left as it is. Name a new folder, or add --overwrite.")


def write_kernel(folder: Path, kernel: Kernel, overwrite: bool) -> None:
    """Writes a native kernel. No file is replaced until the new ones are whole on disk, and other files stay."""
    check_kernel_folder(folder, overwrite)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as cleanup:
            parts = {}
            for name in NATIVE_FILES:
                parts[name] = part = folder / f".kernelkiln-{secrets.token_hex(8)}.part"
                cleanup.callback(part.unlink, missing_ok=True)
                with part.open("xb") as opened:
                    opened.write(kernel.files[name].encode())
                    opened.flush()
                    os.fsync(opened.fileno())
                if (folder / name).is_file():
                    shutil.copymode(folder / name, part)
            for name, part in parts.items():
                part.replace(folder / name)
    except OSError as error:
        raise InputError(f"Cannot write a kernel to {folder}: {error.strerror}.") from None
