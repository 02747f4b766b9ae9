"""Runs `optimize` on the CPU. Tasks are really inspected and models really run; only times are made up."""

import importlib.util
import secrets
import sys
from types import SimpleNamespace

import pytest
from exported import like_the_reference, won
from samples import reply_with, with_made_up_baselines
from scripted_pool import ScriptedPool
from small_models import WORKLOADS, ModelHardware, OwnCodeWithEstimates, VariantOnCpu

from kernelkiln import open_run
from kernelkiln.evaluator.service import jobs
from kernelkiln.workloads import api
from kernelkiln.workloads.judging import model_judge
from kernelkiln.workloads.session import WorkerKinds


class InspectingPool(ScriptedPool):
    """Every kernel passes, and beats PyTorch."""

    def __init__(self, evaluator):
        super().__init__(environment=evaluator.environment, gpu=evaluator.gpu)
        self._evaluator = evaluator

    def prepare(self, job):
        task = self._evaluator.with_inferred_ranges(job.task) if job.infers_ranges else job.task
        facts = self._evaluator.inspect(task)
        return jobs.Prepared(task=task, facts=facts, baselines=with_made_up_baselines(self._evaluator, facts))

    def evaluate(self, job):
        verdict = won(job.task, environment=self.machine.environment)
        return jobs.Judged(verdicts={0: verdict})


def each_swap_gains(variant):
    return (2000 if variant.mode == "eager" else 1000) - 100 * len(variant.offers)


@pytest.fixture
def optimize(endpoint, request, monkeypatch, tmp_path):
    """`clock` gives a variant's wall time, or is None for the real one. `optimize.notes` has what was said.

    In a test that is marked `gpu`, the model runs there, under Inductor and CUDA graphs.
    """
    is_on_gpu = request.node.get_closest_marker("gpu")
    evaluator = request.getfixturevalue("on_gpu" if is_on_gpu else "on_stand_in")

    def optimize(workload, run=None, kernel=None, clock=each_swap_gains, modes=("compile",), workers=(), **options):
        on_cpu = {"hardware": ModelHardware, "own_code": OwnCodeWithEstimates, "variant": VariantOnCpu}
        kinds = ({} if is_on_gpu else on_cpu) | dict(workers)
        monkeypatch.setattr(api, "WORKERS", WorkerKinds(**kinds))
        monkeypatch.setattr(model_judge, "COMPILED_BASELINES", modes)
        if clock:
            monkeypatch.setattr(model_judge.Variant, "time_us", clock)
        endpoint.script(*[reply_with(kernel or like_the_reference())] * 20)
        optimize.notes, regions = [], options.pop("regions", 1)
        options = {"model": "m", "base_url": endpoint.url, "attempts": 1, "tune": 0, "profile": False} | options
        hooks = {"progress": optimize.notes.append, "open_pool": lambda *_: InspectingPool(evaluator)}
        api.optimize_run(api.as_workload(workload, run), tmp_path / "run", options, regions, **hooks)
        return open_run(tmp_path / "run")

    return optimize


@pytest.fixture
def small():
    """Imports a small workload, with a seeded model."""

    def small(name):
        if "import timm" in (WORKLOADS / f"{name}.py").read_text():
            pytest.importorskip("timm")
        spec = importlib.util.spec_from_file_location(f"{name}_{secrets.token_hex(2)}", WORKLOADS / f"{name}.py")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return SimpleNamespace(path=WORKLOADS / f"{name}.py", get_model=module.get_model, run=module.run, module=module)

    return small
