"""Runs a package's self-test before it is written. It holds a model's code, so it gets a new, confined process."""

import io
import os
import runpy
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

from kernelkiln.evaluator import Evaluator, Fault
from kernelkiln.evaluator.faults import describe
from kernelkiln.evaluator.workers.untrusted import BUILD_SECONDS, UntrustedWorker
from kernelkiln.exporter.contents import Operation, package_files, within
from kernelkiln.exporter.writing import write
from kernelkiln.records import Task

MAX_OUTPUT_CHARACTERS = 4000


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
        return False, "It gave no result."


def self_test(evaluator: Evaluator, package: str, operations: Sequence[Operation]) -> tuple[bool, str]:
    """Whether it passed, and all that it printed beside its passes."""
    tasks = Task(name=package, source="\n".join(own.entries[0].task.source for own in operations))
    with evaluator.start_confined(SelfTestWorker, tasks) as worker:
        write(folder := worker.scratch / "export", within(package, package_files(operations)))
        try:
            return UntrustedWorker(worker, BUILD_SECONDS * len(operations)).api.run(folder, package)
        except Fault as fault:
            return False, fault.reason
