"""Blame follows the codes of faults and never their wording, and calls to workers are typed."""

import pkgutil
from types import SimpleNamespace
from typing import Protocol
from unittest import mock

import pytest
from samples import LEAKY, judge, passed, stand_in_kernel, tile_kernel
from scripted_pool import real

from kernelkiln.errors import SetupError
from kernelkiln.evaluator import Fault, retries
from kernelkiln.evaluator.building.extension_builds import ExtensionBuilds
from kernelkiln.evaluator.building.extensions import Extension
from kernelkiln.evaluator.building.interfaces import new_compiler_worker
from kernelkiln.evaluator.faults import CannotBuild, MachineFault, MemoryTaken
from kernelkiln.evaluator.interfaces import new_candidate_worker
from kernelkiln.evaluator.service import jobs
from kernelkiln.evaluator.timing.baselines import measure_baselines
from kernelkiln.evaluator.workers.calls import RemoteCall, import_name, proxy
from kernelkiln.evaluator.workers.client import WorkerLost

# Each of these once decided who was to blame.
OUR_PHRASES = (
    "CUDA Tile kernels cannot be compiled here. This machine's driver cannot load CUDA Tile kernels. "
    "Its process was killed by SIGKILL. compute-sanitizer's racecheck found a fault. Another process holds 100%."
)


@pytest.mark.parametrize("form", [stand_in_kernel, tile_kernel])
@pytest.mark.parametrize("body", ["raise RuntimeError({!r})", "print({!r}, flush=True)\nos._exit(1)"])
def test_a_kernel_that_says_our_phrases_gains_nothing(without_gpu, form, body):
    job = jobs.Evaluate(task=LEAKY, facts=without_gpu.inspect(LEAKY), kernel=form(body.format(OUR_PHRASES)), timeout=60)
    verdict = jobs.perform(without_gpu, job).verdicts[0]
    assert "cannot be compiled here" in verdict.reason
    assert (verdict.status, verdict.code, without_gpu.lost_a_worker) == ("crashed", None, False)


def test_a_worker_that_is_killed_has_the_code_for_it(without_gpu):
    assert judge(without_gpu, stand_in_kernel("os.kill(os.getpid(), 9)")).code == "killed"


def test_a_code_about_tile_excuses_only_a_tile_kernel(without_gpu):
    body = "from kernelkiln.runtime.errors import TileDriverError\nraise TileDriverError('In any words.')"
    assert judge(without_gpu, stand_in_kernel(body)).status == "crashed"
    with pytest.raises(CannotBuild, match="driver cannot load"):
        judge(without_gpu, tile_kernel(body))


@pytest.fixture
def count_tries(tmp_path, monkeypatch):
    """Counts the tries of a job that meets one fault, on a full disk and a GPU of which others hold `taken`."""
    monkeypatch.setattr(retries, "MIN_SCRATCH_BYTES", float("inf"))

    def count_tries(reason, code, taken):
        session, tries = SimpleNamespace(faults=[], environment=True, memory_of_others=lambda: taken), []

        def work():
            tries.append(True)
            session.faults.append(Fault("crashed", reason, code))

        tasks = SimpleNamespace(memory_bytes=2**34, forget_tasks=lambda: None)
        retries.retry_after_shortage(work, session, tasks, tmp_path)
        return len(tries)

    return count_tries


def test_a_shortage_is_known_by_its_code_alone(count_tries):
    assert count_tries("CUDA out of memory. No space left on device", None, taken=1) == 1
    assert count_tries("In any words.", "out_of_memory", taken=0) == 2
    with pytest.raises(MemoryTaken):
        count_tries("In any words.", "out_of_memory", taken=1)
    with pytest.raises(SetupError, match="is full"):
        count_tries("In any words.", "disk_full", taken=0)


def test_a_baseline_that_runs_out_of_memory_keeps_the_code():
    session = mock.Mock(baseline=mock.Mock(side_effect=Fault("crashed", "In any words.", "out_of_memory")))
    with pytest.raises(MachineFault, match="could not be timed") as raised:
        measure_baselines(session, LEAKY, mock.Mock(timed=lambda _: [mock.MagicMock()]), real().baselines.environment)
    assert raised.value.code == "out_of_memory"


def test_finalists_that_fit_only_one_at_a_time_are_not_timed_a_second_time(on_stand_in, monkeypatch):
    sizes = []

    def confirm(finalists, _):
        sizes.append(len(finalists))
        if len(finalists) > 1:
            return {0: on_stand_in.refusal(Fault("crashed", "In any words.", "out_of_memory"))}
        return {0: passed(1)}

    monkeypatch.setattr(on_stand_in, "_judge", lambda *_: SimpleNamespace(confirm=confirm))
    finalists = ((stand_in_kernel(), passed(2)),) * 2
    job = jobs.Confirm(task=LEAKY, facts=real().facts, timeout=1, finalists=finalists, baselines=real().baselines)
    assert jobs.perform(on_stand_in, job).verdicts == {0: passed(1), 1: passed(1)} and sizes == [2, 1, 1]


def test_a_killed_extension_build_keeps_the_code_on_another_machine(tmp_path):
    server = mock.MagicMock(folder=tmp_path)
    worker = server.start_confined.return_value.__enter__.return_value
    worker.factory, worker.exchange.side_effect = new_compiler_worker, WorkerLost("In any words.", code="killed")
    here, there = (ExtensionBuilds(server, real().baselines.environment.gpu, False, tmp_path) for _ in range(2))
    here.toolchain = there.toolchain = ("any", None)
    extension = Extension(function="load_inline", options={})
    assert here._cached(extension).code == "killed"
    there.unpack(here.pack([extension]))
    worker.exchange.side_effect = AssertionError
    assert there._cached(extension).code == "killed"


class AdderApi(Protocol):
    def add(self, first: int, second: int = ...) -> list[int]: ...


class Adder:
    def add(self, first: int, second: int = 0) -> list[int]:
        return [first + second]


def new_adder() -> AdderApi:
    raise AssertionError("only the worker may call the factory")


@pytest.mark.parametrize("factory", [new_adder, Adder])
def test_a_proxy_sends_the_arguments_and_the_type_of_the_result(factory):
    call = proxy(factory, lambda call: call).add(1, second=2)
    assert call == RemoteCall("add", (1,), {"second": 2}, list[int])
    assert call.message == {"method": "add", "args": (1,), "kwargs": {"second": 2}}


def test_a_proxy_has_only_the_methods_of_its_interface():
    with pytest.raises(AttributeError, match="subtract"):
        proxy(new_adder, pytest.fail).subtract(1)


def test_another_process_can_find_a_factory_by_its_name():
    assert pkgutil.resolve_name(import_name(new_candidate_worker)) is new_candidate_worker
