"""Tests the confinement from inside a worker, and refuses to go on where it does not hold."""

import contextlib
import os
import socket
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from kernelkiln.errors import InputError, SetupError

UNCONFINED_VARIABLE, READABLE = "KERNELKILN_UNCONFINED", "KERNELKILN_READABLE"
LANDLOCK, SECCOMP = "Landlock (Linux 5.13 or newer)", "seccomp (Linux on x86-64 or Arm64)"


class Protection(NamedTuple):
    against: str
    needs: str


PROTECTIONS = {
    "reads": Protection("reading your files", LANDLOCK),
    "writes": Protection("writing or deleting your files", LANDLOCK),
    "metadata": Protection("changing the modes, owners and times of your files", SECCOMP),
    "processes": Protection("reading or signalling other processes", f"{LANDLOCK} and {SECCOMP}"),
    "network": Protection("using the network", SECCOMP),
}


class Unconfined(SetupError):
    """This machine cannot confine a worker, and the user has not allowed that."""


def allowed_gaps() -> set[str]:
    """Returns the protections that the user has agreed to go without."""
    names = {name.lower() for name in os.environ.get(UNCONFINED_VARIABLE, "").replace(",", " ").split()}
    if unknown := sorted(names - PROTECTIONS.keys()):
        raise InputError(
            f"{UNCONFINED_VARIABLE} holds {unknown[0]}. It takes any of these names: {','.join(PROTECTIONS)}"
        )
    return names


def named_readable() -> tuple[Path, ...]:
    paths = [Path(entry).expanduser() for entry in os.environ.get(READABLE, "").split(os.pathsep) if entry]
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(f"{READABLE} names {missing[0]}, which does not exist.")
    return tuple(path.resolve() for path in paths)


def describe_gaps(gaps: Collection[str]) -> str:
    return "This machine cannot keep a kernel's code from " + "; ".join(PROTECTIONS[gap].against for gap in gaps) + "."


def refuse_unless_allowed(gaps: Collection[str]) -> None:
    if not allowed_gaps().issuperset(gaps):
        raise Unconfined(
            f"{describe_gaps(gaps)} `kernelkiln doctor` says what it lacks. If that is safe here, as in a container "
            f"that holds no secrets, set {UNCONFINED_VARIABLE}={','.join(gaps)}"
        )


class ConfinementTester:
    """Runs in a confined worker. Each test is aimed at a dummy file or at the process that started the worker."""

    def gaps(self, dummy: Path) -> list[str]:
        """Returns the protections that do not hold. `dummy` is a file outside the worker's scratch folder."""
        parent, before = os.getppid(), dummy.stat()
        _succeeds(lambda: dummy.chmod(before.st_mode ^ 0o100), lambda: os.utime(dummy, (0, 0)))
        failed = {
            "metadata": (dummy.stat().st_mode, dummy.stat().st_mtime) != (before.st_mode, before.st_mtime),
            "reads": _succeeds(dummy.read_bytes, lambda: list(dummy.parent.iterdir())),
            "writes": _succeeds(lambda: os.truncate(dummy, 0), lambda: dummy.write_bytes(b""), dummy.unlink),
            "processes": _succeeds(lambda: os.kill(parent, 0), Path(f"/proc/{parent}/cmdline").read_bytes),
            "network": _succeeds(lambda: socket.socket().close()),
        }
        return [name for name in PROTECTIONS if failed[name]]


def _succeeds(*attempts: Callable[[], object]) -> bool:
    """Makes every attempt, and returns whether any succeeded."""
    succeeded = False
    for attempt in attempts:
        with contextlib.suppress(OSError):
            attempt()
            succeeded = True
    return succeeded
