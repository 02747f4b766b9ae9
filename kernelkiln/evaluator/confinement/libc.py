"""Linux system calls that Python does not wrap."""

import ctypes
import functools
import os


@functools.cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Confining a worker failed: {os.strerror(ctypes.get_errno())}")
    return result
