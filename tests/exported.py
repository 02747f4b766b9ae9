"""Exports made-up winners, and imports the packages so that CPU tensors take the kernels' path."""

import importlib
import importlib.util
import os
import secrets
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
from cpu_hardware import IdleBackend
from samples import ENVIRONMENT, passed, run_with_seeds

import kernelkiln
from kernelkiln.records import JUDGE_VERSION, Sanitized

WITHOUT_KERNELKILN = 'import sys\nsys.modules["kernelkiln"] = None  # so that importing it fails\n'


def as_winner(verdict):
    return verdict.model_copy(update={"confirmed_in": 1, "sanitizer": Sanitized(state="passed", detail="")})


def won(task, *times_us, **fields):
    """A made-up verdict with a time for each timed shape."""
    shapes = task.timed_shapes
    results = [passed(us, shape=shape.name).results[0] for shape, us in zip(shapes, times_us or [1] * 99, strict=False)]
    verdict = passed(1, environment=ENVIRONMENT.model_copy(update={"judge": JUDGE_VERSION}))
    return as_winner(verdict.model_copy(update={"results": tuple(results), **fields}))


def export_of(folder, evaluator, task, kernel, verdict=None, **options):
    name = secrets.token_hex(4)
    run = run_with_seeds(folder / f"run_{name}", evaluator, task, verdict or won(task), seed=kernel)
    return kernelkiln.export(run, folder / f"out_{name}", **options)


class Counting(IdleBackend):
    def __init__(self):
        self.launched = []

    def launch(self, launch):
        self.launched.append(launch.kernel)


def load(folder, name=None):
    """Imports the package in `folder`, as under `name`."""
    spec = importlib.util.spec_from_file_location(name or folder.name, folder / "__init__.py")
    package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


def on_stand_in_gpu(written, name=None):
    """The package. Its `gpu` has the names of the kernels `launched`, and a `stream` and more that a test can set."""
    package = load(written.folder / written.package, name)
    gpu = package.gpu = SimpleNamespace(launched=[], stream=0, capturing=False, capability=ENVIRONMENT.gpu.capability)
    backend = Counting()
    backend.launched = gpu.launched
    importlib.import_module(f"{package.__name__}._kiln.runtime.kernels").replace_backend(backend)
    hardware = importlib.import_module(f"{package.__name__}._kiln.hardware")
    hardware.capability, hardware.current_device = lambda _: gpu.capability, lambda: -1
    hardware.current_stream, hardware.is_capturing = lambda _: gpu.stream, lambda: gpu.capturing
    package.set_strict()
    return package


def falls_back(package, call, message):
    """Strict mode names the reason. Gives what the call returns otherwise."""
    with pytest.raises(package.Unverified, match=message):
        call()
    package.set_strict(False)
    try:
        with warnings.catch_warnings(action="ignore", category=package.FallbackWarning):
            return call()
    finally:
        package.set_strict()


def run_without_kernelkiln(script, *paths, cwd=None):
    """In a process that cannot import kernelkiln."""
    path = os.pathsep.join([*map(str, paths), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", WITHOUT_KERNELKILN + script]
    done = subprocess.run(command, cwd=cwd, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
