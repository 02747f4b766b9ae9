"""The worker that runs only the user's own code, unconfined: it builds the model, profiles it and checks results."""

import gc
import os
import pkgutil
from pathlib import Path

import psutil
import torch

from kernelkiln.evaluator.confinement.allowlist import TaskModules
from kernelkiln.evaluator.faults import Fault
from kernelkiln.evaluator.pytorch_baselines import whole_model_options
from kernelkiln.exporter.export_runtime.model_swaps import SwapPlan, apply_plan
from kernelkiln.records import Phase, WorkloadProfile, WorkloadTimes
from kernelkiln.runtime.torch_compat import compile_in_processes
from kernelkiln.workloads import wall_times
from kernelkiln.workloads.concurrency import copies_that_fit
from kernelkiln.workloads.entry_points import entry_points_of, find_phases
from kernelkiln.workloads.interfaces import BusyTimes, FoundPhases, ModelDevice, Profiled, RecordedPhases, WholeTimes
from kernelkiln.workloads.judging.accuracy import AccuracyCheck
from kernelkiln.workloads.judging.recorded_calls import record_calls
from kernelkiln.workloads.regions.catalogue import RegionCatalogue
from kernelkiln.workloads.regions.costs import ESTIMATED_GPU, RegionCosts
from kernelkiln.workloads.regions.recorder import GraphRecorder
from kernelkiln.workloads.snapshot import LoadedWorkload, load_workload, save_workload
from kernelkiln.workloads.workload_file import blaming_workload, build_workload


class OwnCodeWorker:
    def open(self, hardware: str, variables: dict[str, str], folder: Path) -> ModelDevice:
        """Takes the caller's working folder, and the variables that workers lack. Loading a model may need them."""
        os.environ.update(variables)
        os.chdir(folder)
        self._hardware = pkgutil.resolve_name(hardware)()
        self._environment = self._hardware.environment()
        self._device = self._hardware.device if self._environment else torch.device("cpu")
        if self._device.type == "cuda":
            compile_in_processes()
        return ModelDevice(name=str(self._device), environment=self._environment)

    def take_snapshot(self, file: Path, source: str, snapshot: Path) -> TaskModules:
        if self._device.type == "cuda":
            torch.set_default_device(self._device)
        return save_workload(*build_workload(file, source), snapshot)

    def find_phases(self, snapshot: Path) -> FoundPhases:
        """The first step of a profile. `trace_regions`, `time_regions` and `profile` follow."""
        with blaming_workload("run(model) failed"):
            workload = self._load(snapshot)
            if {weight.device.type for weight in workload.model.parameters()} == {"cpu"} != {self._device.type}:
                raise Fault("bad_task", "The model is on the CPU. Move it to the GPU.")
            self._phases = find_phases(workload)
        del workload
        copies = self._copies_that_fit()
        return FoundPhases(entry_points=entry_points_of(self._phases), is_timed=bool(self._environment), copies=copies)

    def trace_regions(self, snapshot: Path) -> None:
        """Traces the model and compiles its regions. It times nothing, so other workers may be on the GPU."""
        self._workload = self._load(snapshot)
        with blaming_workload("run(model) works, but not under torch.compile"):
            recorder = GraphRecorder(self._workload, entry_points_of(self._phases))
        self._graphs = [calls for calls in recorder.calls if calls.phase in self._phases]
        if not self._graphs:
            raise Fault("bad_task", " ".join(["torch.compile found no graph in the model.", *recorder.graph_breaks]))
        with torch.device("cpu"):
            self._costs = RegionCosts(self._graphs, self._hardware, self._environment)
        self._notes = (*recorder.graph_breaks, *self._costs.notes)

    def time_regions(self) -> None:
        with torch.device("cpu"):
            self._costs.measure()

    def profile(self, name: str, digest: str, whole: WholeTimes | None) -> Profiled:
        graphs, costs, measured = self._graphs, self._costs, whole.busy.phases if whole else {}
        with torch.device("cpu"):
            catalogue = RegionCatalogue(self._workload.model, graphs, list(self._phases), costs)
        profile = WorkloadProfile(
            name=name,
            digest=digest,
            gpu=self._environment.gpu.name if self._environment else ESTIMATED_GPU,
            times=_workload_times(whole) if whole else None,
            entry_points=entry_points_of(self._phases),
            phases=tuple(
                Phase(
                    name=phase.name,
                    calls=len(phase.shapes),
                    regions_us=sum(calls.count * costs.graph_us(calls) for calls in graphs if calls.phase == key),
                    **dict(measured.get(key, ())),
                )
                for key, phase in self._phases.items()
            ),
            regions=tuple(catalogue.regions),
            notes=self._notes,
        )
        return Profiled(profile=profile, tasks=catalogue.tasks)

    def warm_up(self, snapshot: Path, compiled: list[str]) -> None:
        """Readies the workload for `wall_us` and `busy_times`, with these entry points compiled."""
        self._workload = self._load(snapshot)
        apply_plan("", SwapPlan(compiled, whole_model_options("compile")), self._workload.model)
        failure = "works, but not under torch.compile with CUDA graphs" if compiled else "failed"
        with blaming_workload(f"run(model) {failure}"):
            for _ in range(wall_times.WARM_RUNS):
                self._workload.run()

    def wall_us(self) -> float:
        with blaming_workload("run(model) failed"):
            return wall_times.median_us(self._workload)

    def busy_times(self) -> BusyTimes:
        with blaming_workload("run(model) failed"):
            return wall_times.busy_times(self._workload)

    def record_calls(self, snapshot: Path, calls: Path) -> RecordedPhases:
        """Saves calls of the model in the folder `calls`, and works out their results."""
        with blaming_workload("run(model) failed"):
            keys = record_calls(lambda: self._load(snapshot), calls)
        copies = self._copies_that_fit()
        with blaming_workload("A recorded call of the model could not be made again"):
            self._check = AccuracyCheck(lambda: self._load(snapshot), calls)
        self._free_memory()
        return RecordedPhases(keys=keys, notes=tuple(self._check.notes), copies=copies)

    def allow_errors_of(self, results: Path) -> None:
        """Counts the results of a baseline as PyTorch's own."""
        with torch.device("cpu"):
            self._check.allow_errors_of(results)

    def why_inaccurate(self, results: Path) -> str | None:
        with torch.device("cpu"):
            return self._check.why_inaccurate(results)

    def _load(self, snapshot: Path) -> LoadedWorkload:
        with blaming_workload("The model could not be copied to another process"):
            return load_workload(snapshot, self._device)

    def _copies_that_fit(self) -> int:
        """Call it after an eager run. A model on the CPU would take all cores, so it gets one copy."""
        self._free_memory()
        if self._device.type != "cuda":
            return 1
        free_host_bytes = psutil.virtual_memory().available
        return copies_that_fit(torch.cuda.max_memory_reserved(), torch.cuda.mem_get_info()[0], free_host_bytes)

    def _free_memory(self) -> None:
        if self._device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()


def _workload_times(whole: WholeTimes) -> WorkloadTimes:
    return WorkloadTimes(
        eager_us=whole.eager_us,
        compiled_us=whole.compiled_us,
        idle_us=max(0, whole.compiled_us - whole.busy.total_us),
        outside_us=whole.busy.outside_us,
    )
