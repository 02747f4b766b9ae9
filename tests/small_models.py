"""The small workloads of tests/data/workloads, and workers that run a whole model's kernels on the CPU."""

import importlib
import importlib.machinery
import importlib.util
import secrets
import sys
from pathlib import Path
from unittest import mock

import torch
from cpu_hardware import CpuHardware
from exported import like_the_reference, on_stand_in_gpu, use_stand_in_gpu

import kernelkiln
from kernelkiln.workloads.interfaces import FoundPhases
from kernelkiln.workloads.judging.variant_worker import VariantWorker
from kernelkiln.workloads.own_code_worker import OwnCodeWorker

WORKLOADS = Path(__file__).parent / "data/workloads"
# timm's models use none of these, and PyPI's torchvision does not import beside a CPU build of torch.
TIMM_IMPORTS = (
    "torchvision",
    "torchvision.ops",
    "torchvision.ops.misc",
    "torchvision.models.feature_extraction",
    "timm.data",
    "timm.data.constants",
)


def import_timm():
    if "timm" not in sys.modules and importlib.util.find_spec("timm"):
        absent = {} if importlib.util.find_spec("torchvision") else {name: mock.MagicMock() for name in TIMM_IMPORTS}
        for module in absent.values():
            module.FrozenBatchNorm2d = type("FrozenBatchNorm2d", (torch.nn.Module,), {})
        sys.modules.update(absent)
        try:
            importlib.import_module("timm")
        finally:
            for name in absent:
                del sys.modules[name]


import_timm()  # also in each worker, which imports this file to make its class


def without_inductor():
    """Keeps AOTAutograd, which traces a swapped graph as Inductor's does. Inductor takes a minute a model on a CPU."""
    from torch._dynamo.backends.debugging import aot_eager
    from torch._inductor import compile_fx

    return mock.patch.object(compile_fx, "compile_fx", lambda graph, inputs, **_: aot_eager(graph, inputs))


class OwnCodeOnCpu(OwnCodeWorker):
    def __init__(self):
        torch.set_num_threads(1)
        without_inductor().start()


class OwnCodeWithEstimates(OwnCodeOnCpu):
    """Profiles as a machine without a GPU does, which is quicker."""

    def find_phases(self, snapshot: Path) -> FoundPhases:
        self._environment = None
        return super().find_phases(snapshot)


class RoomForCopies:
    """Lets copies of the model compile together, as on a large GPU."""

    def _copies_that_fit(self):
        return 4


class OwnCodeWithRoom(RoomForCopies, OwnCodeWithEstimates):
    pass


class TimedOwnCodeWithRoom(RoomForCopies, OwnCodeOnCpu):
    pass


class ModelHardware(CpuHardware):
    """The stand-in GPU, with the real torch.compile."""

    def __init__(self):
        pass

    def copy_gb_per_s(self):
        return 3000.0

    def tflop_per_s(self, precision):
        return 500.0


class VariantWithInductor(VariantWorker):
    def __init__(self):
        torch.set_num_threads(1)

    def import_package(self, package):
        return use_stand_in_gpu(super().import_package(package), strict=False)


class VariantOnCpu(VariantWithInductor):
    def __init__(self):
        super().__init__()
        without_inductor().start()


def exported_package(run, folder):
    """The run's export on the stand-in GPU, in strict mode."""
    package = on_stand_in_gpu(kernelkiln.export(run, folder / f"fast_{secrets.token_hex(3)}", test=False))
    torch.compiler.reset()
    return package


def seeded(function, *arguments):
    torch.manual_seed(5)
    return function(*arguments)


def like_the_reference_but(*lines):
    """A stand-in kernel that runs these lines on the reference's `result`, which they may change."""
    kernel, call = like_the_reference(), "super().forward(*args, **kwargs)"
    body = "\n        ".join([f"result = {call}", *lines, "return result"])
    return kernel.model_copy(
        update={"files": kernel.files | {"model.py": kernel.files["model.py"].replace(f"return {call}", body)}}
    )
