"""Runs the checks before an export: those that a stored kernel has not had, and the package's self-test."""

import dataclasses
import io
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

from kernelkiln.errors import SetupError
from kernelkiln.evaluator import Evaluator, Fault
from kernelkiln.evaluator.faults import describe
from kernelkiln.evaluator.workers.untrusted import BUILD_SECONDS, UntrustedWorker
from kernelkiln.exporter.contents import TaskExport, package_files, within
from kernelkiln.exporter.selection import SelectedKernel, Selection
from kernelkiln.exporter.stored_layouts import with_stored_layouts
from kernelkiln.exporter.task_code import reference_sources
from kernelkiln.exporter.writing import write
from kernelkiln.records import Task, Verdict

UNSANITIZED = (
    "has not passed compute-sanitizer, and that could not be done here. Export it on a machine with the CUDA toolkit "
    "and a GPU of its architecture, or give --allow-unsanitized."
)
MAX_OUTPUT_CHARACTERS = 4000


@dataclasses.dataclass(frozen=True)
class MissingChecks:
    """Gives stored kernels the sanitizer and the current judge's checks, where this machine can."""

    evaluator: Evaluator | None
    allow_unsanitized: bool
    timeout: float
    progress: Callable[[str], None]

    def of(self, selection: Selection) -> tuple[Selection | None, list[str]]:
        """Gives the selection without the kernels that fail, or None if the winner fails, and the reason for each."""
        kept: list[SelectedKernel] = []
        reasons = []
        for selected in selection.kernels:
            verdict = self._verdict(selection, selected)
            if not verdict.refused and (verdict.is_sanitized or self.allow_unsanitized):
                kept.append(dataclasses.replace(selected, verdict=verdict))
                continue
            why = f"is now refused. {verdict.reason}" if verdict.refused else UNSANITIZED
            if not kept:
                return None, [f"its winner, attempt {selected.attempt.id}, {why}"]
            reasons.append(f"The winner runs in place of attempt {selected.attempt.id}, which {why}")
            kept[0] = dataclasses.replace(kept[0], shapes=kept[0].shapes + selected.shapes)
        return dataclasses.replace(selection, kernels=tuple(kept)), reasons

    def _verdict(self, selection: Selection, selected: SelectedKernel) -> Verdict:
        """Adds what this machine can check to the stored verdict. What it cannot check is not held against a kernel."""
        if not self.evaluator or (selected.verdict.is_sanitized and not selected.verdict.is_of_older_judge):
            return selected.verdict
        try:
            return self._checked(self.evaluator, selection, selected)
        except (Fault, SetupError) as error:
            self.progress(f"{selection.task.name}: attempt {selected.attempt.id} could not be checked here. {error}")
            return selected.verdict

    def _checked(self, evaluator: Evaluator, selection: Selection, selected: SelectedKernel) -> Verdict:
        """Runs the missing checks, and gives the new verdict. Raises Fault for a task that does not run here."""
        verdict, task, kernel = selected.verdict, selection.task, selected.kernel
        if not (evaluator.environment and evaluator.gpu.capability == selection.environment.gpu.capability):
            return verdict
        is_older, needs_sanitizing = verdict.is_of_older_judge, not verdict.is_sanitized and evaluator.has_sanitizer
        if not (is_older or needs_sanitizing):
            return verdict
        self.progress(f"{task.name}: checking attempt {selected.attempt.id} again")
        evaluator.builds.cubin_store.put(selection.cubins)
        facts = with_stored_layouts(evaluator.inspect(task), selection.facts)

        def check() -> Verdict:
            checked = evaluator.recheck(task, facts, kernel, verdict, self.timeout) if is_older else verdict
            if needs_sanitizing and not checked.refused:
                return evaluator.sanitize(task, facts, kernel, checked, self.timeout)
            return checked

        return evaluator.retrying_shortages(check)


class SelfTestWorker:
    def run(self, folder: Path, package: str) -> tuple[bool, str]:
        os.environ["KERNELKILN_CACHE"] = str(Path.cwd())
        sys.path.insert(0, str(folder))
        sys.argv[1:] = ["test"]
        absent = dict.fromkeys(name for name in sys.modules if name.partition(".")[0] == "kernelkiln")
        with mock.patch.dict(sys.modules, absent), redirect_stdout(output := io.StringIO()), redirect_stderr(output):
            try:
                runpy.run_module(package, run_name="__main__")
            except SystemExit as ending:
                lines = (line for line in output.getvalue().splitlines() if ": ok: " not in line)
                return not ending.code, "\n".join(lines)[-MAX_OUTPUT_CHARACTERS:]
            except Exception as error:
                return False, describe(error)
        return False, "The self-test ended without an exit status."


def self_test(evaluator: Evaluator, package: str, operations: Sequence[TaskExport]) -> tuple[bool, str]:
    """Runs the self-test in a new, confined worker. Gives whether it passed, and its lines other than passes."""
    sources = (text for each in operations for text in reference_sources(each.task, each.launchers).values())
    tasks = Task(name=package, source="\n".join(sources))  # it stands only for their imports
    with evaluator.start_confined(SelfTestWorker, tasks) as worker:
        write(folder := worker.scratch / "export", within(package, package_files(operations)))
        try:
            return UntrustedWorker(worker, BUILD_SECONDS * len(operations)).api.run(folder, package)
        except Fault as fault:
            return False, fault.reason
