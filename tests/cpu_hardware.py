"""A stand-in for the GPU, so that the referee, the candidate worker and all between them run in CI.

Launches do nothing here: a test's launcher computes with torch, and launches only to keep the rule.
"""

import contextlib
import gc
import hashlib
import os
import sys
import tempfile
import time
import weakref
from pathlib import Path
from unittest import mock

import torch

from kernelkiln.evaluator.emulation.workers import HostHardware
from kernelkiln.evaluator.gpu.device_memory import MemoryUse
from kernelkiln.evaluator.gpu.hardware import GpuHardware
from kernelkiln.evaluator.gpu.known_gpus import known_gpu
from kernelkiln.numerics.trace import Sample
from kernelkiln.records import JUDGE_VERSION, Environment
from kernelkiln.runtime import DeviceFacts
from kernelkiln.runtime.torch_compat import TorchDispatchMode, tree_leaves

GPU = known_gpu("H100").model_copy(update={"name": "stand-in"})


def buffer_folder():
    """Where a confined worker may open a file for writing. Each pytest process has its own."""
    name = "kernelkiln-" + hashlib.sha256(os.environ["KERNELKILN_CACHE"].encode()).hexdigest()[:16]
    return Path("/dev/shm" if sys.platform == "linux" else "/tmp", name)


def crowded_flag():
    """While this file exists, another program is taken to hold all the memory."""
    return buffer_folder() / "crowded"


class IdleBackend:
    def device_facts(self):
        return DeviceFacts(**GPU.model_dump())

    def launch(self, launch):
        launch.check_limits(self.device_facts())


class HostTimer:
    """Counts in whole milliseconds, from one, so that equal work takes equal time."""

    def __init__(self, timer):
        pass

    def expect(self, seconds):
        pass

    hold = expect

    def start(self):
        self.samples = []

    def untimed(self, call):
        return call()

    def time(self, call):
        began = time.perf_counter()
        result = call()
        self.samples.append(Sample(time_us=round((time.perf_counter() - began) * 1e3 + 1) * 1e3))
        return result

    def finish(self, own_symbols):
        return self.samples


class Allocations(TorchDispatchMode):
    """Counts the storages that operators make, for as long as they live."""

    live = peak = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given, made = (
            {leaf.untyped_storage() for leaf in tree_leaves(tree) if torch.is_tensor(leaf)}
            for tree in ((args, kwargs), result)
        )
        for storage in made - given:
            self.add(storage.nbytes())
            weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


class CpuHardware(HostHardware):
    backend = IdleBackend()
    timer = HostTimer

    def __init__(self):
        torch.compile = lambda model, **_: model  # inductor would take most of a minute a task

    def environment(self):
        return Environment(
            gpu=GPU, torch=torch.__version__, triton=None, nvrtc="0", driver_cuda="0", judge=JUDGE_VERSION
        )

    def share(self, size):
        descriptor, name = tempfile.mkstemp(dir=buffer_folder())
        os.ftruncate(descriptor, size)
        os.close(descriptor)
        return name, self.open_shared(name)

    def cold_event_times_ms(self, call, count):
        timer = HostTimer("events")
        timer.start()
        for _ in range(count):
            timer.time(call)
        return [sample.time_us / 1e3 for sample in timer.samples]

    @contextlib.contextmanager
    def watch_memory(self):
        with Allocations() as allocations:
            yield (use := MemoryUse())
        gc.collect()
        use.peak_bytes, use.kept_bytes = allocations.peak, allocations.live

    def copy_gb_per_s(self):
        return 10.0

    def tflop_per_s(self, precision):
        return 0.1

    def memory_bytes(self):
        return 2**34

    def free_bytes(self):
        return 0 if crowded_flag().exists() else self.memory_bytes()

    find_tool = launch_facts = HostHardware.nothing


class OtherCpuHardware(CpuHardware):
    def environment(self):
        return super().environment().model_copy(update={"gpu": GPU.model_copy(update={"name": "other stand-in"})})


class GpuWithoutCupti(GpuHardware):
    def environment(self):
        with mock.patch("torch.profiler.profile.start", side_effect=RuntimeError("CUPTI is taken")):
            return super().environment()


class Onlooker:
    def visible(self) -> str:
        return os.environ["CUDA_VISIBLE_DEVICES"]


class NoGpu:
    def environment(self):
        return None
