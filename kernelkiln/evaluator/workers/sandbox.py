"""Confines the calling process and all that it starts. Needs no privileges, and works inside containers.

Landlock keeps writes to named folders. A seccomp filter cuts off the network, and holds every descendant
in the process group so that one signal ends them all.
"""

import contextlib
import ctypes
import errno
import os
import platform
import socket
import struct
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

PR_GET_SECCOMP, PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 21, 22, 38, 2

LANDLOCK_CREATE_RULESET, LANDLOCK_ADD_RULE, LANDLOCK_RESTRICT_SELF = 444, 445, 446
WRITE_FILE, REFER, TRUNCATE = 1 << 1, 1 << 13, 1 << 14
REMOVE_AND_MAKE = 0x1FF0
SCOPE_SIGNAL = 1 << 1
ABI_WITH_REFER, ABI_WITH_TRUNCATE, ABI_WITH_SIGNALS = 2, 3, 6

# Root keeps the right to read a user's files, where torch may be installed, and loses all others.
CAPABILITY_VERSION, CAP_DAC_OVERRIDE = 0x20080522, 1 << 1

LOAD, JUMP_IF_EQUAL, JUMP_IF_AT_LEAST, RETURN = 0x20, 0x15, 0x35, 0x06
ALLOW, ERRNO = 0x7FFF0000, 0x00050000
NUMBER_AT, ARCHITECTURE_AT, FIRST_ARGUMENT_AT = 0, 4, 16
IO_URING_SETUP, FIRST_X32_CALL = 425, 0x40000000


class _Calls(NamedTuple):
    architecture: int
    socket: int
    connect: int
    setpgid: int
    setsid: int


# CUDA needs it to open a buffer of another process.
SHARED_MEMORY = Path("/dev/shm")
SYSTEM_CALLS = {"x86_64": _Calls(0xC000003E, 41, 42, 109, 112), "aarch64": _Calls(0xC00000B7, 198, 203, 154, 157)}

_libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None


def landlock_version() -> int:
    """0 where there is none."""
    return max(0, _libc.syscall(LANDLOCK_CREATE_RULESET, None, 0, 1)) if _libc else 0


def has_seccomp() -> bool:
    return _libc is not None and platform.machine() in SYSTEM_CALLS and _libc.prctl(PR_GET_SECCOMP, 0, 0, 0, 0) >= 0


def gaps() -> list[str]:
    """What this system cannot keep a kernel's code from."""
    held = {
        "writing to your files": landlock_version() >= 1,
        "reading your processes' environment": landlock_version() >= 1,
        "emptying your files": landlock_version() >= ABI_WITH_TRUNCATE,
        "signalling your processes": landlock_version() >= ABI_WITH_SIGNALS,
        "using the network": has_seccomp(),
        "leaving processes behind": has_seccomp(),
    }
    return [harm for harm, stopped in held.items() if not stopped]


def confine(writable: Iterable[Path], sockets: bool = False) -> None:
    """Applies what this system offers. Threads that already run are not covered."""
    if _libc is None:
        return
    _checked(_libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    if os.geteuid() == 0:
        header = ctypes.create_string_buffer(struct.pack("Ii", CAPABILITY_VERSION, 0))
        if _libc.capset(header, struct.pack("6I", CAP_DAC_OVERRIDE, CAP_DAC_OVERRIDE, 0, 0, 0, 0)):
            _checked(_libc.capset(header, bytes(24)))
    limit_writes(writable)
    if has_seccomp():
        code = ctypes.create_string_buffer(program := _filter(SYSTEM_CALLS[platform.machine()], sockets))
        header = ctypes.create_string_buffer(struct.pack("HP", len(program) // 8, ctypes.addressof(code)))
        _checked(_libc.prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, header, 0, 0))


def limit_writes(writable: Iterable[Path]) -> None:
    """Each call can only narrow what the last allowed. It also hides other processes' memory and environment."""
    if not (_libc and (version := landlock_version())):
        return
    on_files = WRITE_FILE | TRUNCATE * (version >= ABI_WITH_TRUNCATE)
    on_folders = on_files | REMOVE_AND_MAKE | REFER * (version >= ABI_WITH_REFER)
    handled = struct.pack("3Q", on_folders, 0, SCOPE_SIGNAL * (version >= ABI_WITH_SIGNALS))
    ruleset = _checked(_libc.syscall(LANDLOCK_CREATE_RULESET, handled, len(handled), 0))
    for path in (*writable, *_devices()):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            opened = os.open(path, os.O_PATH)
            rule = struct.pack("=Qi", on_folders if path.is_dir() else on_files, opened)
            _checked(_libc.syscall(LANDLOCK_ADD_RULE, ruleset, 1, rule, 0))
            os.close(opened)
    _checked(_libc.syscall(LANDLOCK_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _devices() -> list[Path]:
    """CUDA opens the GPU's files for writing (dxg under WSL), and names its threads through /proc."""
    return [*Path("/dev").glob("nvidia*"), Path("/dev/dxg"), Path("/dev/null"), Path("/proc/self/task")]


def _filter(calls: _Calls, sockets: bool) -> bytes:
    def step(operation: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
        return struct.pack("HBBI", operation, skip_if_true, skip_if_false, value)

    def on(number: int, outcome: bytes, test: int = JUMP_IF_EQUAL) -> bytes:
        return step(test, number, 0, len(outcome) // 8) + outcome

    allow, refuse, pretend = step(RETURN, ALLOW), step(RETURN, ERRNO | errno.EACCES), step(RETURN, ERRNO)
    denied = allow if sockets else refuse
    return b"".join(
        [
            step(LOAD, ARCHITECTURE_AT) + step(JUMP_IF_EQUAL, calls.architecture, 1) + refuse,
            step(LOAD, NUMBER_AT),
            on(FIRST_X32_CALL, refuse, JUMP_IF_AT_LEAST),
            on(IO_URING_SETUP, refuse),  # which could do all that is refused here
            # CUDA listens on a local socket. Connecting to one could reach Docker or an SSH agent.
            on(calls.socket, step(LOAD, FIRST_ARGUMENT_AT) + on(socket.AF_UNIX, allow) + denied),
            on(calls.connect, denied),
            # ninja gives up if these fail.
            on(calls.setpgid, pretend),
            on(calls.setsid, pretend),
            allow,
        ]
    )


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Confining a worker failed: {os.strerror(ctypes.get_errno())}")
    return result
