"""Keeps a shortage of GPU memory or disk from being blamed on a kernel or a task. It goes by the faults' codes."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.faults import Fault, MachineFault, MemoryTaken
from kernelkiln.evaluator.gpu import memory
from kernelkiln.evaluator.gpu_session import GpuSession
from kernelkiln.evaluator.task_preparer import TaskPreparer

MIN_SCRATCH_BYTES = 2**28

Result = TypeVar("Result")


def retry_after_shortage(work: Callable[[], Result], session: GpuSession, tasks: TaskPreparer, scratch: Path) -> Result:
    """Does `work`. After a shortage, raises SetupError if other programs caused it, and otherwise tries once more."""

    def is_worth_repeating(faults: Sequence[Fault | MachineFault]) -> bool:
        if any(fault.code == "disk_full" for fault in faults) and shutil.disk_usage(scratch).free < MIN_SCRATCH_BYTES:
            raise SetupError(f"The disk of {scratch.parent} is full, and workers write there.")
        reasons = " ".join(fault.reason for fault in faults if fault.code in ("out_of_memory", "task_out_of_memory"))
        if not (reasons and session.environment) or memory.asked_too_much(reasons, tasks.memory_bytes or 0):
            return False
        tasks.forget_tasks()  # the shortage may have spoilt a plan or a baseline
        if (taken := session.memory_of_others()) > memory.CROWDED_SHARE:
            raise MemoryTaken(f"Another process holds {taken:.0%} of the GPU's memory, and too little is left.")
        return True  # the program that held the memory may have left since

    session.faults.clear()
    try:
        result = work()
    except (Fault, MachineFault) as fault:
        if not is_worth_repeating([fault]):
            raise
    else:
        if not is_worth_repeating(session.faults):
            return result
    session.faults.clear()
    return work()
