"""Runs a model's command, and kills every process that it started once it exits or kernelkiln closes a pipe.

It is run as a script, with that pipe's descriptor, the folder to run in, and the command's arguments.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time

import psutil

CANNOT_START = 127
PR_SET_CHILD_SUBREAPER = 36
POLL_SECONDS = 0.02
# A command that is stopped early has this long to tidy up, such as to stop a container.
GRACE_SECONDS = 2
# Killed processes are gone at once, unless they belong to another user or hang in a driver.
KILL_SECONDS = 5


def supervise(watched: int, folder: str, arguments: list[str]) -> int:
    """Runs the command to its end, and gives its exit status as a shell would."""
    if sys.platform == "linux":  # so that a process which leaves its parent and its group is still found
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    stops = []
    signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))
    try:
        command = subprocess.Popen(arguments, cwd=folder, process_group=0)
    except OSError as error:
        print(f"{error.strerror}: {error.filename}. Check the model's command.", file=sys.stderr)
        return CANNOT_START
    pipe = select.poll()  # select.select cannot take the high descriptors of a busy run
    pipe.register(watched, select.POLLIN)
    while command.poll() is None:
        if stops or pipe.poll(1000 * POLL_SECONDS):
            _signal_group(command.pid, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                command.wait(GRACE_SECONDS)
            _kill_all(command)
            return 128 + signal.SIGTERM  # its reply is incomplete, whatever status it exited with
    _kill_all(command)
    return command.returncode if command.returncode >= 0 else 128 - command.returncode


def _signal_group(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def _kill_all(command: "subprocess.Popen[bytes]") -> None:
    _signal_group(command.pid, signal.SIGKILL)
    deadline = time.monotonic() + KILL_SECONDS
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(left, POLL_SECONDS)


if __name__ == "__main__":
    sys.exit(supervise(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
