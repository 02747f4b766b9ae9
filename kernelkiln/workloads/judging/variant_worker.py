"""The confined worker that runs one variant of a model: a baseline, or one with an export's kernels swapped in."""

import collections
import importlib
import os
import shutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import safetensors.torch
import torch

from kernelkiln.evaluator.pytorch_baselines import whole_model_options
from kernelkiln.exporter.export_runtime import model_swaps
from kernelkiln.exporter.export_runtime.explanation import explain
from kernelkiln.runtime.torch_compat import (
    compile_in_processes,
    give_triton_kernels_one_name,
    trace_without_source_files,
)
from kernelkiln.workloads.interfaces import SwapCounts
from kernelkiln.workloads.judging.accuracy import VARIANT_SEED
from kernelkiln.workloads.judging.recorded_calls import replay
from kernelkiln.workloads.snapshot import load_workload
from kernelkiln.workloads.wall_times import WARM_RUNS
from kernelkiln.workloads.workload_file import blaming_workload


class VariantWorker:
    _package: Any = None

    def use_compile_cache(self, folder: Path, is_writable: bool) -> None:
        """A variant with kernels starts from a copy of the baselines' cache, and so from their tuning."""
        if not is_writable:
            folder = Path(shutil.copytree(folder, Path.cwd() / "compile"))
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(folder), TRITON_CACHE_DIR=str(folder / "triton"))
        give_triton_kernels_one_name()
        if is_writable and torch.cuda.is_available():
            compile_in_processes()

    def load(self, snapshot: Path, device: str, entry_points: list[str], mode: str) -> None:
        """Loads the model, to run as the baseline `mode`."""
        os.environ["KERNELKILN_CACHE"] = str(Path.cwd())
        trace_without_source_files()  # the workload's file may hold a secret, so it stays closed
        with blaming_workload("The model could not be loaded in a confined process", is_confined=True):
            self._workload = load_workload(snapshot, torch.device(device))
        self._plan = model_swaps.SwapPlan(entry_points, whole_model_options(mode))
        if self._plan.options is not None:
            model_swaps.apply_plan("", self._plan, self._workload.model)

    def swap_in(self, package: Path, operations: list[str]) -> None:
        """Applies some of a package's swaps, by the package's own code. An earlier one takes precedence."""
        with blaming_workload("Its package could not be loaded"):
            self._package = self.import_package(package)
            offered = importlib.import_module(f"{package.name}._swaps").PLAN.swaps
            swaps = [swap for name in operations for swap in offered if swap.operation == name]
            own = importlib.import_module(f"{package.name}._kiln.model_swaps")
            own.apply_plan(package.name, self._plan._replace(swaps=swaps), self._workload.model)

    def import_package(self, package: Path) -> ModuleType:
        sys.path.insert(0, str(package.parent))
        return importlib.import_module(package.name)

    def replay(self, calls: Path, results: Path) -> None:
        with blaming_workload("A recorded call of the model failed", is_confined=True):
            safetensors.torch.save_file(replay(self._workload, calls, VARIANT_SEED), results)

    def warm_up(self) -> SwapCounts:
        """Compiles and records whatever `run` needs, and says what was swapped and ran in its first run."""
        calls = model_swaps.swapped_calls(self._workload.model).values()
        for call in calls:
            call.total.clear()
        decisions = (self._package.explain if self._package else explain)(self.run).decisions
        total = sum((call.total for call in calls), collections.Counter[str]())
        for _ in range(WARM_RUNS - 1):
            self.run()
        forward = [decision for decision in decisions if decision.direction == "forward"]
        ran = {decision.operation for decision in forward if decision.ran == "kernel"}
        return SwapCounts(
            by_phase={key: dict(counts) for call in calls for key, counts in call.replacements.items()},
            total=dict(total),
            why_no_kernel={own.operation.rpartition(".")[2]: own.reason for own in forward if own.operation not in ran},
        )

    def run(self) -> None:
        with blaming_workload("run(model) failed", is_confined=True):
            self._workload.run()

    def run_uncompiled(self) -> None:
        """Runs the workload with any torch.compile of its own turned off."""
        with torch.compiler.set_stance("force_eager"):
            self.run()
