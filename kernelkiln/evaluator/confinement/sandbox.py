"""Confines the calling process and all that it starts, in two steps.

Some workers need more while they start: CUDA opens another process's buffer through /dev/shm, and a profiler attaches
through /proc and a socket. `Sandbox.narrow` takes that away before a kernel's code loads.
"""

import ctypes
import os
import struct
import sys
from pathlib import Path

from kernelkiln.evaluator.confinement import checked, landlock, libc, seccomp
from kernelkiln.evaluator.confinement.landlock import FileAccess
from kernelkiln.records import Record

PR_SET_NO_NEW_PRIVS = 38
# Root keeps the right to read a user's files, where torch may be installed, and loses all others.
CAPABILITY_VERSION, CAP_DAC_OVERRIDE = 0x20080522, 1 << 1
SHARED_MEMORY = Path("/dev/shm")
# CUDA names its threads by writing under /proc/self/task.
OWN_PROCESS = FileAccess(readable=(Path("/proc/self"),), writable=(Path("/proc/self/task"),))


class SandboxSupport(Record):
    """The confinement mechanisms that this system has."""

    landlock_abi: int
    has_seccomp: bool


def find_support() -> SandboxSupport:
    return SandboxSupport(landlock_abi=landlock.abi_version(), has_seccomp=seccomp.is_available())


class Sandbox(Record):
    means: SandboxSupport
    access: FileAccess
    writable_at_first: tuple[Path, ...] = ()
    hosts_tool: bool = False
    """Leaves sockets and signals to a tool such as compute-sanitizer. The process that it watches gives them up."""

    def enter(self) -> None:
        """Confines this process as far as the system can. Call it before any thread starts."""
        global current
        current = self
        if sys.platform != "linux":
            return
        checked(libc().prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
        if os.geteuid() == 0:
            header = ctypes.create_string_buffer(struct.pack("Ii", CAPABILITY_VERSION, 0))
            if libc().capset(header, struct.pack("6I", CAP_DAC_OVERRIDE, CAP_DAC_OVERRIDE, 0, 0, 0, 0)):
                checked(libc().capset(header, bytes(24)))
        self.narrow(*self.writable_at_first)
        if self.means.has_seccomp:
            seccomp.install(
                sockets=self.hosts_tool,
                signals=self.hosts_tool or self.means.landlock_abi >= landlock.ABI_WITH_SIGNALS,
                truncation=self.means.landlock_abi >= landlock.ABI_WITH_TRUNCATE,
            )

    def narrow(self, *still_writable: Path) -> None:
        if self.means.landlock_abi:
            landlock.restrict(self.access | OWN_PROCESS | FileAccess(writable=still_writable), self.means.landlock_abi)


current: Sandbox | None = None
"""The sandbox that this process has entered."""
