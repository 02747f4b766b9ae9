"""A filter of system calls, for what Landlock does not cover.

It cuts off the network, leaves the modes, owners and times of files alone, and holds every descendant in the process
group, so that one signal ends them all.
"""

import ctypes
import errno
import os
import platform
import socket
import struct
import sys

from kernelkiln.evaluator.confinement import checked, libc

PR_GET_SECCOMP, SET_MODE_FILTER, ALL_THREADS = 21, 1, 1
LOAD, AND, JUMP_IF_EQUAL, JUMP_IF_AT_LEAST, RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
STEP_BYTES, ALLOWED, ERRNO = 8, 0x7FFF0000, 0x00050000
NUMBER_AT, ARCHITECTURE_AT, ARGUMENTS_AT = 0, 4, 16
FIRST_X32_CALL = 0x40000000
SOCKET_TYPE_BITS, ACCESS_MODE_BITS, WHOLE_WORD = 0xF, 3, 0xFFFFFFFF
# The ioctls FS_IOC_SETFLAGS and FS_IOC_FSSETXATTR, as chattr makes them.
SETTING_ATTRIBUTES = (0x40086602, 0x401C5820)
# F_SETOWN and F_SETOWN_EX, then FIOSETOWN and SIOCSPGRP. Each has a descriptor send SIGIO to a process.
SIGNALLING_FCNTLS, SIGNALLING_IOCTLS = (8, 15), (0x8901, 0x8902)

ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# Each system call's number on x86-64 and on Arm64, or None where there is no such call.
CALLS: dict[str, tuple[int | None, int | None]] = {
    "add_key": (248, 217), "chmod": (90, None), "chown": (92, None), "connect": (42, 203), "fchmod": (91, 52),
    "fchmodat": (268, 53), "fchmodat2": (452, 452), "fchown": (93, 55), "fchownat": (260, 54), "fcntl": (72, 25),
    "file_setattr": (469, 469), "fremovexattr": (199, 16), "fsetxattr": (190, 7), "futimesat": (261, None),
    "io_uring_setup": (425, 425), "ioctl": (16, 29), "keyctl": (250, 219), "kill": (62, 129), "lchown": (94, None),
    "lremovexattr": (198, 15), "lsetxattr": (189, 6), "open": (2, None), "openat": (257, 56), "openat2": (437, 437),
    "pidfd_send_signal": (424, 424), "prlimit64": (302, 261), "removexattr": (197, 14), "removexattrat": (466, 466),
    "request_key": (249, 218), "rt_sigqueueinfo": (129, 138), "rt_tgsigqueueinfo": (297, 240), "seccomp": (317, 277),
    "setpgid": (109, 154), "setsid": (112, 157), "setxattr": (188, 5), "setxattrat": (463, 463), "socket": (41, 198),
    "socketpair": (53, 199), "tgkill": (234, 131), "tkill": (200, 130), "truncate": (76, 45), "utime": (132, None),
    "utimensat": (280, 88), "utimes": (235, None),
}  # fmt: skip
# A filter cannot see paths, and linkers and shutil.copy make these calls on their own files. So they succeed, and do
# nothing.
CHANGING_METADATA = [name for name in CALLS if any(part in name for part in ("chmod", "chown", "utime", "attr"))]


def is_available() -> bool:
    is_known = sys.platform == "linux" and platform.machine() in ARCHITECTURES
    return is_known and libc().prctl(PR_GET_SECCOMP, 0, 0, 0, 0) >= 0


def install(*, sockets: bool, signals: bool, truncation: bool) -> None:
    """Installs the filter on every thread. Each argument says whether the filter lets that through."""
    rules = dict.fromkeys([*CHANGING_METADATA, "setpgid", "setsid"], NO_OP)  # ninja gives up if the last two fail
    # io_uring could do all that is refused here, and the kernel's keyring holds credentials.
    rules |= dict.fromkeys(("io_uring_setup", "add_key", "keyctl", "request_key"), REFUSE)
    # Path.touch makes a file only if setting its times to the present, by its path, has failed.
    rules["utimensat"] = _by_argument(1, [0], NO_OP, _by_argument(2, [0], REFUSE, NO_OP))
    rules["prlimit64"] = _by_argument(0, [0, os.getpid()], ALLOW, REFUSE)
    rules["ioctl"] = _by_argument(1, [*SETTING_ATTRIBUTES, *(() if signals else SIGNALLING_IOCTLS)], REFUSE, ALLOW)
    rules |= ({} if sockets else _no_network()) | ({} if signals else _own_signals())
    rules |= {} if truncation else _no_truncation()

    architecture = ARCHITECTURES[platform.machine()]
    bpf = _instruction(LOAD, ARCHITECTURE_AT) + _instruction(JUMP_IF_EQUAL, architecture, 1) + REFUSE
    bpf += _instruction(LOAD, NUMBER_AT) + _if(FIRST_X32_CALL, REFUSE, JUMP_IF_AT_LEAST)
    bpf += b"".join(_if(number, rule) for name, rule in rules.items() if (number := _number(name)) is not None)
    code = ctypes.create_string_buffer(bpf := bpf + ALLOW)
    program = struct.pack("HP", len(bpf) // STEP_BYTES, ctypes.addressof(code))
    if checked(libc().syscall(_number("seccomp"), SET_MODE_FILTER, ALL_THREADS, program)):
        raise OSError("Confining a worker failed: one of its threads has a seccomp filter of its own.")


def _no_network() -> dict[str, bytes]:
    """Allows a local socket, which CUDA listens on, but no connection or datagram, which could reach Docker."""
    connected = _by_argument(1, [socket.SOCK_STREAM, socket.SOCK_SEQPACKET], ALLOW, REFUSE, SOCKET_TYPE_BITS)
    local = _by_argument(0, [socket.AF_UNIX], connected, REFUSE)
    return {"socket": local, "socketpair": local, "connect": REFUSE}


def _own_signals() -> dict[str, bytes]:
    """Allows signals only to this process and its whole group, since a filter cannot tell a child from a stranger."""
    own = _by_argument(0, [0, os.getpid()], ALLOW, REFUSE)
    return {
        **dict.fromkeys(("kill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"), own),
        **dict.fromkeys(("tkill", "pidfd_send_signal"), REFUSE),
        "fcntl": _by_argument(1, list(SIGNALLING_FCNTLS), REFUSE, ALLOW),
    }


def _no_truncation() -> dict[str, bytes]:
    """Blocks the ways to empty a file without opening it for writing. A filter cannot see the flags of openat2."""
    without_writing = [os.O_TRUNC | os.O_RDONLY, os.O_TRUNC | ACCESS_MODE_BITS]
    opening = {
        name: _by_argument(position, without_writing, REFUSE, ALLOW, os.O_TRUNC | ACCESS_MODE_BITS)
        for name, position in (("open", 1), ("openat", 2))
    }
    return opening | {"truncate": REFUSE, "openat2": _instruction(RETURN, ERRNO | errno.ENOSYS)}


def _number(call: str) -> int | None:
    return CALLS[call][list(ARCHITECTURES).index(platform.machine())]


def _by_argument(position: int, values: list[int], if_among: bytes, otherwise: bytes, bits: int = WHOLE_WORD) -> bytes:
    """Returns BPF code that runs `if_among` if an argument's masked value is in `values`, and else `otherwise`."""
    loaded = _instruction(LOAD, ARGUMENTS_AT + 8 * position) + _instruction(AND, bits)
    return loaded + b"".join(_if(value, if_among) for value in values) + otherwise


def _if(value: int, outcome: bytes, test: int = JUMP_IF_EQUAL) -> bytes:
    return _instruction(test, value, 0, len(outcome) // STEP_BYTES) + outcome


def _instruction(operation: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_true, skip_if_false, value)


ALLOW, REFUSE, NO_OP = (_instruction(RETURN, outcome) for outcome in (ALLOWED, ERRNO | errno.EACCES, ERRNO))
