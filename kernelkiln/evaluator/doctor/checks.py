"""Collects the checks of `kernelkiln doctor`. They run in confined workers, to see the machine as a kernel does."""

import contextlib
from typing import Protocol

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.confinement.landlock import abi_version
from kernelkiln.evaluator.confinement.protections import LANDLOCK, PROTECTIONS, UNCONFINED_VARIABLE, allowed_gaps
from kernelkiln.evaluator.evaluator import Evaluator
from kernelkiln.evaluator.workers.limits import MB, Limits
from kernelkiln.records import Check

SHARING = "GPU sharing"


class DoctorApi(Protocol):
    def checks(self) -> list[Check]: ...
    def share_buffer(self) -> str: ...
    def open_buffer(self, name: str) -> None: ...


def new_doctor_worker() -> DoctorApi:
    from kernelkiln.evaluator.doctor.worker import DoctorWorker

    return DoctorWorker()


def check_machine() -> list[Check]:
    try:
        with Evaluator(own_tasks=True) as evaluator:
            # As in a run, CUDA starts unconfined first, since only then can the driver make its device files.
            with contextlib.suppress(SetupError):  # the checks say what is wrong
                _ = evaluator.environment
            with evaluator.start_for_task(new_doctor_worker) as worker:
                checks = worker.api.checks()
            has_gpu = any(check.name == "GPU" and check.state == "ok" for check in checks)
            return [*checks, _check_sharing(evaluator, has_gpu), *_confinement(evaluator.confinement_gaps), _limits()]
    except SetupError as error:
        return [Check(name="torch", state="broken", found=str(error), remedy="Install it: pip install 'torch>=2.11'")]


def _check_sharing(evaluator: Evaluator, has_gpu: bool) -> Check:
    if not has_gpu:
        return Check(name=SHARING, state="absent", found="not tried", remedy="It needs a GPU.")
    try:
        with (
            evaluator.start_for_task(new_doctor_worker) as first,
            evaluator.start_for_task(new_doctor_worker) as second,
        ):
            second.api.open_buffer(name=first.api.share_buffer())
    except SetupError as error:
        return Check(name=SHARING, state="broken", found=str(error))
    return Check(name=SHARING, state="ok", found="two processes share a buffer on the GPU, as the judge's do")


def _confinement(gaps: list[str]) -> list[Check]:
    allowed, checks = allowed_gaps(), []
    for name, protection in PROTECTIONS.items():
        title = f"confined {name}"
        if name not in gaps:
            checks.append(Check(name=title, state="ok", found=f"a test worker was kept from {protection.against}"))
            continue
        found = f"nothing keeps a kernel from {protection.against}"
        remedy = f"It needs {protection.needs}."
        if LANDLOCK in protection.needs and not abi_version():
            remedy += " Landlock is off or missing here."
        if name in allowed:
            checks.append(
                Check(name=title, state="absent", found=f"{found}, as {UNCONFINED_VARIABLE} allows", remedy=remedy)
            )
        else:
            remedy += f" No kernel runs here until you set {UNCONFINED_VARIABLE}={','.join(gaps)}"
            checks.append(Check(name=title, state="broken", found=found, remedy=remedy))
    return checks


def _limits() -> Check:
    limits = Limits()
    found = (
        f"{limits.memory_bytes // MB} MB of memory, {limits.output_bytes // MB} MB of output, "
        f"{limits.scratch_bytes // MB} MB of files and {limits.processes} processes"
    )
    return Check(name="kernels' limits", state="ok", found=found)
