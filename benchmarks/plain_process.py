"""What benchmarks share to run and time a kernel in their own process, outside the judge."""

import contextlib
import statistics
import tempfile
from collections.abc import Callable
from types import ModuleType

import torch

from kernelkiln.evaluator.backends import backend_of
from kernelkiln.evaluator.correctness.weights import prepare
from kernelkiln.evaluator.loading import construct
from kernelkiln.evaluator.timing.timer import Timer
from kernelkiln.records import Attempt, Task

GPU = torch.device("cuda")
SAMPLES = 45


def device_us(timer: Timer, call: Callable[[], object]) -> float:
    call()
    timer.start()
    for _ in range(SAMPLES):
        timer.time(call)
    return statistics.median(sample.time_us for sample in timer.finish(()))


def as_judged(attempt: Attempt, task: Task, module: ModuleType) -> torch.nn.Module:
    """`module` is the task's, loaded at one shape."""
    candidate = backend_of(attempt.kernel)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        candidate.load(module)
    prepare(model := construct(candidate.model_class(module), module, task, GPU))
    return model
