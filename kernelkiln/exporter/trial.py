"""Runs a package's self-test before it is written. It holds a model's code, so it runs in a confined worker."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from kernelkiln.evaluator import Evaluator, Refusal
from kernelkiln.evaluator.workers.suspect import BUILD_SECONDS, Suspect
from kernelkiln.exporter.contents import Files, within
from kernelkiln.exporter.writing import write

TESTER = "kernelkiln.exporter.trial:Tester"
MAX_OUTPUT_CHARACTERS = 4000


class Tester:
    def run(self, folder: Path, package: str) -> tuple[bool, str]:
        path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
        variables = {**os.environ, "PYTHONPATH": path, "KERNELKILN_CACHE": str(Path.cwd())}
        command = [sys.executable, "-B", "-m", package, "test"]
        done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        lines = done.stdout.decode(errors="replace").splitlines()
        return not done.returncode, "\n".join(line for line in lines if ": ok: " not in line)[-MAX_OUTPUT_CHARACTERS:]


def self_test(evaluator: Evaluator, package: str, files: Files, operations: int) -> tuple[bool, str]:
    """Whether it passed, and all that it printed beside its passes."""
    with tempfile.TemporaryDirectory() as folder, evaluator.start_worker(TESTER, confined=True) as worker:
        write(Path(folder), within(package, files))
        try:
            suspect = Suspect(worker, BUILD_SECONDS * operations)
            outcome: tuple[bool, str] = suspect.call("run", tuple[bool, str], folder=Path(folder), package=package)
        except Refusal as refusal:
            return False, refusal.reason
    return outcome
