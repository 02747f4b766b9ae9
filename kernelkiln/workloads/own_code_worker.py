"""The worker that runs only the user's own code, unconfined: it builds the model, profiles it and checks results."""

import gc
import os
import pkgutil
from pathlib import Path

import torch

from kernelkiln.evaluator.confinement.allowlist import TaskModules
from kernelkiln.evaluator.faults import Fault
from kernelkiln.exporter.export_runtime.model_calls import intercept
from kernelkiln.records import Phase, WorkloadProfile
from kernelkiln.workloads import wall_times
from kernelkiln.workloads.entry_points import entry_points_of, find_phases
from kernelkiln.workloads.interfaces import ModelDevice, Profiled, RecordedPhases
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
        return ModelDevice(name=str(self._device), environment=self._environment)

    def take_snapshot(self, file: Path, source: str, snapshot: Path) -> TaskModules:
        if self._device.type == "cuda":
            torch.set_default_device(self._device)
        return save_workload(*build_workload(file, source), snapshot)

    def profile(self, snapshot: Path, name: str, digest: str) -> Profiled:
        with blaming_workload("run(model) failed"):
            phases = find_phases(self._load(snapshot))
        workload, entry_points = self._load(snapshot), entry_points_of(phases)
        if {weight.device.type for weight in workload.model.parameters()} == {"cpu"} != {self._device.type}:
            raise Fault("bad_task", "The model is on the CPU. Move it to the GPU.")
        with blaming_workload("run(model) works, but not under torch.compile"):
            recorder = GraphRecorder(workload, entry_points)
        if not (graphs := [calls for calls in recorder.calls if calls.phase in phases]):
            raise Fault("bad_task", " ".join(["torch.compile found no graph in the model.", *recorder.graph_breaks]))
        costs = RegionCosts(self._hardware, self._environment)
        with torch.device("cpu"):
            catalogue = RegionCatalogue(workload.model, graphs, list(phases), costs)
        times, measured = None, dict[str, wall_times.PhaseTimes]()
        if self._environment:
            for path in entry_points:
                intercept(workload.model.get_submodule(path), None)
            torch.compiler.reset()  # or the sizes that were just traced as symbolic would stay so
            with blaming_workload("run(model) works, but not under torch.compile with CUDA graphs"):
                times, measured = wall_times.measure(workload, entry_points)
        profile = WorkloadProfile(
            name=name,
            digest=digest,
            gpu=self._environment.gpu.name if self._environment else ESTIMATED_GPU,
            times=times,
            entry_points=entry_points,
            phases=tuple(
                Phase(
                    name=phase.name,
                    calls=len(phase.shapes),
                    regions_us=sum(calls.count * costs.graph_us(calls) for calls in graphs if calls.phase == key),
                    **(measured[key]._asdict() if key in measured else {}),
                )
                for key, phase in phases.items()
            ),
            regions=tuple(catalogue.regions),
            notes=tuple(recorder.graph_breaks),
        )
        return Profiled(profile=profile, tasks=catalogue.tasks)

    def record_calls(self, snapshot: Path, calls: Path) -> RecordedPhases:
        """Saves calls of the model in the folder `calls`, and works out their results."""
        with blaming_workload("run(model) failed"):
            keys = record_calls(lambda: self._load(snapshot), calls)
        with blaming_workload("A recorded call of the model could not be made again"):
            self._check = AccuracyCheck(lambda: self._load(snapshot), calls)
        if self._device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
        return RecordedPhases(keys=keys, notes=tuple(self._check.notes))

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
