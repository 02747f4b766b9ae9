"""One kernel's build as a value, for a machine that shares no disk with the one that built it."""

import contextlib
from dataclasses import dataclass

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.building.build_queue import CUBINS, BuildNeeds, BuildQueue
from kernelkiln.evaluator.building.cache import publish, read_folder, write_whole
from kernelkiln.evaluator.building.extension_builds import Packed
from kernelkiln.evaluator.faults import Fault
from kernelkiln.records import Cubins, FaultCode, Kernel, Refused, Task, TaskFacts


@dataclass(frozen=True)
class BuildArtifacts:
    toolchain: str
    refusal: tuple[Refused, str, FaultCode | None] | None
    unfollowed: str | None
    """Why the dry run stopped early, if it did."""
    cubins: dict[str, bytes]
    extensions: Packed
    triton: dict[str, bytes]
    tile: tuple[Cubins, ...]


def pack(builds: BuildQueue, task: Task, facts: TaskFacts, kernel: Kernel, timeout: float) -> BuildArtifacts | None:
    """Builds it. None where this machine lacks the means, which another may have."""
    wants, fault, unfollowed = BuildNeeds(), None, None
    try:
        unfollowed = builds.build(task, facts, kernel, timeout, wants)
    except Fault as found:
        if builds.why_not_its_fault(kernel, found.code):
            return None
        fault = found.status, found.reason, found.code
    except SetupError:
        return None
    files = (builds.cache / CUBINS / key for key in wants.cubins)
    return BuildArtifacts(
        toolchain=builds.toolchain,
        refusal=fault,
        unfollowed=unfollowed,
        cubins={file.name: file.read_bytes() for file in files if file.is_file()},
        extensions=builds.extensions.pack(wants.extensions),
        triton={} if kernel.language == "tile" else read_folder(builds.folder_of(kernel)),
        tile=builds.shelf.take(kernel),
    )


def unpack(builds: BuildQueue, task: Task, kernel: Kernel, timeout: float, parcel: BuildArtifacts) -> None:
    """A parcel that cannot be used or stored is dropped, and the kernel is then built here."""
    if parcel.toolchain != builds.toolchain:
        return
    with contextlib.suppress(OSError, SetupError):
        for key, content in parcel.cubins.items():
            write_whole(builds.cache / CUBINS / key, content)
        builds.extensions.unpack(parcel.extensions)
        builds.shelf.put(parcel.tile)
        if parcel.triton:
            publish(builds.folder_of(kernel), parcel.triton)
        builds.adopt(task, kernel, timeout, Fault(*parcel.refusal) if parcel.refusal else parcel.unfollowed)
