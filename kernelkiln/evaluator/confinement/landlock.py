"""Limits which files a process can open, with Linux's Landlock. That also hides other processes' memory."""

import errno
import os
import shutil
import stat
import struct
import sys
import tempfile
from pathlib import Path
from typing import Any

from kernelkiln.evaluator.confinement import checked, libc
from kernelkiln.records import Record

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
ASK_VERSION, PATH_BENEATH, ALL_THREADS = 1, 1, 1 << 3
WRITE_FILE, READ_FILE, READ_DIR, REFER, TRUNCATE = 1 << 1, 1 << 2, 1 << 3, 1 << 13, 1 << 14
REMOVE_AND_MAKE = 0x1FF0
SCOPE_SIGNAL = 1 << 1
ABI_WITH_REFER, ABI_WITH_TRUNCATE, ABI_WITH_SIGNALS, ABI_WITH_ALL_THREADS = 2, 3, 6, 8

_rename = os.rename


class FileAccess(Record):
    """The files and whole folders that a process may use. Paths that do not exist are ignored."""

    writable: tuple[Path, ...] = ()
    writable_by_name: tuple[Path, ...] = ()
    """Folders that can be used and not listed."""
    readable: tuple[Path, ...] = ()
    readable_by_name: tuple[Path, ...] = ()
    """Folders whose files can be read and not listed."""
    listable: tuple[Path, ...] = ()
    """Folders whose files can be listed and not read."""

    def __or__(self, other: "FileAccess") -> "FileAccess":
        return self.model_copy(update={name: paths + getattr(other, name) for name, paths in self})


def abi_version() -> int:
    """Returns the kernel's Landlock ABI version, or 0 where there is no Landlock."""
    return max(0, libc().syscall(CREATE_RULESET, None, 0, ASK_VERSION)) if sys.platform == "linux" else 0


def restrict(access: FileAccess, abi: int) -> None:
    """Limits this process to `access`. A later call can only narrow it. Before ABI 8, running threads escape it."""
    file_rights = READ_FILE | WRITE_FILE | (TRUNCATE if abi >= ABI_WITH_TRUNCATE else 0)
    everything = file_rights | READ_DIR | REMOVE_AND_MAKE | (REFER if abi >= ABI_WITH_REFER else 0)
    handled = struct.pack("3Q", everything, 0, SCOPE_SIGNAL if abi >= ABI_WITH_SIGNALS else 0)
    ruleset = checked(libc().syscall(CREATE_RULESET, handled, len(handled), 0))
    for paths, rights in (
        (access.writable, everything),
        (access.writable_by_name, everything & ~READ_DIR),
        (access.readable, READ_FILE | READ_DIR),
        (access.readable_by_name, READ_FILE),
        (access.listable, READ_DIR),
    ):
        for path in paths:
            try:
                opened = os.open(path, os.O_PATH)
            except OSError:
                continue
            if granted := rights if stat.S_ISDIR(os.fstat(opened).st_mode) else rights & file_rights:
                checked(libc().syscall(ADD_RULE, ruleset, PATH_BENEATH, struct.pack("=Qi", granted, opened), 0))
            # A rule names an inode, and /proc makes a new one for an entry that has left its cache.
            if not os.fspath(path).startswith("/proc"):
                os.close(opened)
    checked(libc().syscall(RESTRICT_SELF, ruleset, ALL_THREADS if abi >= ABI_WITH_ALL_THREADS else 0))
    os.close(ruleset)
    if abi < ABI_WITH_REFER:
        os.rename = os.replace = _rename_or_copy


def _rename_or_copy(src: Any, dst: Any, **descriptors: Any) -> None:
    """Replaces `os.rename` under ABI 1, which refuses the renames between folders by which Triton fills its cache."""
    try:
        _rename(src, dst, **descriptors)
    except OSError as error:
        if error.errno != errno.EXDEV or descriptors:
            raise
        staged = tempfile.mktemp(dir=Path(dst).parent)
        if Path(src).is_dir():
            shutil.copytree(src, staged)
            _rename(staged, dst)
            shutil.rmtree(src)
        else:
            shutil.copyfile(src, staged)
            _rename(staged, dst)
            Path(src).unlink()
