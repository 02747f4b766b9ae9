"""Keeps the code of tasks and kernels away from the user's files, processes and network, without privileges."""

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
