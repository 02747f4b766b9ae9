"""Exports made-up winners, and imports the packages so that CPU tensors take the kernels' path."""

import importlib
import importlib.util
import os
import secrets
import struct
import subprocess
import sys
import textwrap
import warnings
from types import SimpleNamespace

import pytest
import torch
from cpu_hardware import IdleBackend
from samples import CHECKOUT, ENVIRONMENT, passed, run_with_seeds

import kernelkiln
from kernelkiln.records import JUDGE_VERSION, Kernel, Sanitized, Task
from kernelkiln.tasks.task_reader import read_task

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
    """Lists each launch's name, and its parameters as bytes. It serves a launcher's launches and a replay's alike."""

    def __init__(self):
        self.launched, self.parameters, self.not_replayed, self._ready = [], [], [], {}

    def launch(self, launch):
        self.not_replayed.append(launch.kernel)
        (ready := self.ready_launch(launch)).submit(ready.packed(launch.arguments))

    def ready_launch(self, launch):
        def submit(parameters):
            self.launched.append(launch.kernel)
            self.parameters.append(parameters)

        ready = SimpleNamespace(submit=submit, packed=lambda arguments: b"".join(map(as_parameter, arguments)))
        return self._ready.setdefault((launch.kernel, launch.grid, launch.block), ready)


def as_parameter(value):
    if value is None or isinstance(value, torch.Tensor):
        value = 0 if value is None else value.data_ptr()
    return struct.pack({int: "q", float: "f"}[type(value)], value) if type(value) in (int, float) else bytes(value)


def load(folder, name=None):
    """Imports the package in `folder`, as under `name`."""
    spec = importlib.util.spec_from_file_location(name or folder.name, folder / "__init__.py")
    package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


def on_stand_in_gpu(written, name=None):
    """The package. Its `gpu` has the names of the kernels `launched`, and a `stream` and more that a test can set."""
    return use_stand_in_gpu(load(written.folder / written.package, name))


def use_stand_in_gpu(package, strict=True):
    gpu = package.gpu = SimpleNamespace(launched=[], stream=0, capturing=False, capability=ENVIRONMENT.gpu.capability)
    backend = Counting()
    backend.launched, gpu.parameters, gpu.not_replayed = gpu.launched, backend.parameters, backend.not_replayed
    importlib.import_module(f"{package.__name__}._kiln.runtime.kernels").replace_backend(backend)
    hardware = importlib.import_module(f"{package.__name__}._kiln.runtime.hardware")
    hardware.capability, hardware.current_device = lambda _: gpu.capability, lambda: -1
    hardware.current_stream, hardware.is_capturing = lambda _: gpu.stream, lambda: gpu.capturing
    hardware.ready_launch, hardware.name = backend.ready_launch, lambda _: str(gpu.capability)
    hardware.empty_strided = lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype)
    importlib.import_module(f"{package.__name__}._kiln.runtime.replay").PERIOD = 64  # the CPU allocator's alignment
    package.set_strict(strict)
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


def example(name, **fields):
    """A built-in task or one of examples/, with its tiny shape as the only one."""
    task = read_task(folder if (folder := CHECKOUT / "examples" / name).is_dir() else name)
    shapes = tuple(shape.model_copy(update={"weight": 1}) for shape in task.shapes if shape.name.startswith("tiny"))
    return task.model_copy(update={"shapes": shapes, "baselines": {}, "ranges": {}, **fields})


def task_from(source, **fields):
    """A task whose source may leave out its imports and `get_init_inputs`."""
    start = "from dataclasses import dataclass\n\nimport torch\nfrom torch import nn\n"
    end = "" if "get_init_inputs" in source else "\n\ndef get_init_inputs():\n    return []\n"
    return Task(name="made", source=start + textwrap.dedent(source) + end, **fields)


def with_imports(kernel, line="from kernelkiln.runtime import dropout_mask, philox_state, save_for_backward"):
    return kernel.model_copy(update={"files": kernel.files | {"model.py": f"{line}\n{kernel.files['model.py']}"}})


def like_the_reference():
    """A kernel for cpu_hardware that computes with the task's own forward, after a launch that does nothing."""
    source = """import kernelkiln_task
from kernelkiln.runtime import Kernels

kernels = Kernels("kernel.cu")


class ModelNew(kernelkiln_task.Model):
    def forward(self, *args, **kwargs):
        kernels.launch("idle", grid=1, block=1)
        return super().forward(*args, **kwargs)
"""
    return Kernel(files={"kernel.cu": "__global__ void idle() {}\n", "model.py": source})


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


def self_test_on_the_cpu(package):
    """Gives an export's self-test, made to run without streams or graphs."""
    selftest = importlib.import_module(f"{package.__name__}._kiln.selftest")
    package._kiln.examples.DEVICE = torch.device("cpu")
    selftest._on_another_stream = selftest._from_a_graph = selftest._plain_call
    return selftest


def run_self_test(package, name):
    """Gives whether it passed."""
    return self_test_on_the_cpu(package).run([getattr(package, name).Model])
