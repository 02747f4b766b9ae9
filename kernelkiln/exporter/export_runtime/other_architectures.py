"""Lets a kernel run on an architecture that it was not judged on only after the self-test has passed on that GPU.

The test runs in a process of its own, since a wrong kernel can hang or leave its process unable to use the GPU.
"""

import hashlib
import json
import subprocess
import sys
import tempfile
import threading
from collections.abc import Collection
from pathlib import Path
from types import ModuleType

import torch

from kernelkiln.exporter.export_runtime import fallback
from kernelkiln.exporter.export_runtime.fallback import MAX_REASON, NoKernel
from kernelkiln.exporter.export_runtime.spec import OperationSpec, VerifiedCase
from kernelkiln.runtime import cache, hardware

# This leaves time to build an extension with nvcc.
TEST_SECONDS = 600
# The package may have been imported by its path, and under any name. This gives it a name that it surely can have.
CHILD = """
import importlib.util, json, sys
folder, module, device, answer, sys.path[:] = json.loads(sys.argv[1])
spec = importlib.util.spec_from_file_location("tested_export", folder + "/__init__.py")
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
model = importlib.import_module(f"tested_export.{module}").Model
importlib.import_module("tested_export._kiln.selftest").run_for_a_caller(model, device, answer)
"""


class ArchitectureCheck:
    """Knows which of an operation's cases have passed the self-test on each GPU. The cache on disk remembers passes."""

    def __init__(self, spec: OperationSpec, reference: ModuleType, name: str) -> None:
        self._spec, self._name, self._folder = spec, name, Path(str(reference.__file__)).parent
        self._outcomes: dict[str, list[int] | str] = {}
        """For each model of GPU, the indices of the cases that passed, or why the test failed."""
        self._lock = threading.Lock()
        self.is_suspended = False
        """True in the self-test itself."""

    def require(self, case: VerifiedCase, device: torch.device) -> None:
        """Raises NoKernel unless the case was judged on this architecture, or passes here."""
        if self.is_suspended or hardware.capability(device) == case.capability:
            return
        here, there = (".".join(map(str, found or ())) for found in (hardware.capability(device), case.capability))
        judged = f"was measured at compute capability {there}, and not at this GPU's {here}"
        with self._lock:
            if (gpu := hardware.name(device)) not in self._outcomes:
                stored = cache.load(self._key(device))
                self._outcomes[gpu] = self._test(device) if stored is None else json.loads(stored)
        if isinstance(outcome := self._outcomes[gpu], str):
            raise NoKernel(f"it {judged}, where its self-test failed: {outcome}")
        if self._spec.cases.index(case) not in outcome:
            raise NoKernel(f"it {judged}, where too little memory was free for its self-test")
        advice = "It passed its self-test here, but may be slower than PyTorch: run the package's benchmark."
        fallback.warn_once(self._name, f"{self._name} {judged}. {advice}", unmeasured=True)

    def remember(self, passed: Collection[int], device: torch.device) -> None:
        """Stores a self-test's outcome if every case passed, so that no later process repeats it."""
        cases = self._spec.cases
        if len(passed) == len(cases) and any(case.capability != hardware.capability(device) for case in cases):
            cache.save(self._key(device), json.dumps(sorted(passed)).encode())

    def _key(self, device: torch.device) -> str:
        return hashlib.sha256(repr((self._spec, hardware.name(device), torch.__version__)).encode()).hexdigest()

    def _test(self, device: torch.device) -> list[int] | str:
        if getattr(sys, "frozen", False):  # its executable is the application, not Python
            return "a frozen application cannot start it"
        try:
            with tempfile.TemporaryDirectory() as scratch:
                answer, paths = Path(scratch) / "passed.json", list(map(str, sys.path))
                index = -1 if device.index is None else device.index
                given = json.dumps([str(self._folder.parent), self._folder.name, index, str(answer), paths])
                done = subprocess.run(
                    [sys.executable, "-P", "-c", CHILD, given],
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    errors="replace",
                    timeout=TEST_SECONDS,
                )
                if answer.exists():
                    return list(json.loads(answer.read_bytes()))
        except subprocess.TimeoutExpired:
            return f"it did not end in {TEST_SECONDS} s"
        except OSError as error:
            return str(error)
        failures = [line.partition("FAILED: ")[2] for line in done.stdout.splitlines() if "FAILED: " in line]
        reason = [*failures, *reversed(done.stderr.splitlines()), f"it ended with status {done.returncode}"][0]
        return reason[:MAX_REASON].rstrip(".")
