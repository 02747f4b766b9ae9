import contextlib
import math
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from cpu_hardware import CpuHardware, Onlooker, OtherCpuHardware, crowded_flag
from samples import LEAKY, stand_in_kernel, task_of, write_kernel
from scripted_pool import RemotePool, outcome, real, replies, write_tasks

import kernelkiln
from kernelkiln import InputError, SetupError, Verdict
from kernelkiln.evaluator import Evaluator
from kernelkiln.evaluator.api import judge_pairs
from kernelkiln.evaluator.service import devices, jobs
from kernelkiln.evaluator.service.devices import Device, DeviceSelection, choose_devices
from kernelkiln.evaluator.service.jobs import perform
from kernelkiln.evaluator.service.local_pool import LocalPool
from kernelkiln.pipeline.scheduling import job_dispatcher

GPUS = [
    Device(0, "GPU-aa", 0.9, 1),
    Device(1, "GPU-bb", 0.004, 0),
    Device(2, "GPU-cc", 0.004, 0),
    Device(3, "GPU-dd", 0.5, 0),
]


class FailingPool(RemotePool):
    """Fails one kind of job, the first `times` times."""

    def __init__(self, kind, cause, times=math.inf):
        super().__init__()
        self.trouble, self.times = (kind, cause), times

    def perform(self, job):
        if job.kind != self.trouble[0] or self.times <= 0:
            return super().perform(job)
        self.times -= 1
        return jobs.JobFailed(cause=self.trouble[1], reason="Trouble.")


@pytest.mark.parametrize(
    ("visible", "wanted", "chosen"),
    [
        (None, [], ["GPU-bb", "GPU-cc"]),
        (None, [0, 2], ["GPU-aa", "GPU-cc"]),
        ("0, 2", [], ["2"]),
        ("GPU-b,3", [3], ["3"]),
        ("0,3", [], ["3"]),
        ("", [], [None]),
        ("-1,1", [], [None]),
        ("MIG-ee", [], [None]),
    ],
)
def test_which_gpus_are_used(monkeypatch, visible, wanted, chosen):
    monkeypatch.setattr(devices, "list_devices", lambda: GPUS)
    monkeypatch.setattr(devices, "os", SimpleNamespace(environ={} if visible is None else {devices.VISIBLE: visible}))
    assert choose_devices(wanted).devices == chosen
    with pytest.raises(InputError, match="no GPU 7"):
        choose_devices([7])


def test_like_gpus_work_side_by_side_on_one_job_each(monkeypatch, on_stand_in):
    with (
        Evaluator(hardware=CpuHardware, device="GPU-bb") as twin,
        Evaluator(hardware=OtherCpuHardware) as unlike,
    ):
        evaluators = {"unlike": unlike, "a": on_stand_in, "b": twin}
        monkeypatch.setattr(
            "kernelkiln.evaluator.service.local_pool.Evaluator",
            lambda *_, device: contextlib.nullcontext(evaluators[device]),
        )
        both, busy, used = threading.Barrier(2, timeout=120), set(), []

        def watched(evaluator, job):
            assert evaluator not in busy
            busy.add(evaluator)
            used.append(evaluator)
            both.wait()
            result = perform(evaluator, job)
            busy.remove(evaluator)
            return result

        monkeypatch.setattr("kernelkiln.evaluator.service.local_pool.perform", watched)
        common = {"task": LEAKY, "facts": on_stand_in.inspect(LEAKY), "timeout": 60, "baselines": None}
        bodies = [f"return x.maximum({slope} * x)" for slope in (0.1, 0.2, "1 / 10", 0.3)]
        with LocalPool(DeviceSelection(list(evaluators), []), on_stand_in.gpu, math.inf) as pool:
            futures = [pool.submit(jobs.Evaluate(kernel=stand_in_kernel(body), **common)) for body in bodies]
            assert [future.result().verdicts[0].status for future in futures] == ["passed", "incorrect"] * 2
        assert (pool.machine.slots, set(used)) == (2, {on_stand_in, twin})
        with twin.start_confined(Onlooker) as worker:
            assert worker.api.visible() == "GPU-bb"
        del twin.builds  # which are the other's to close


def test_eval_builds_ahead_keeps_its_order_and_measures_baselines_only_after_a_pass(machine, on_stand_in, monkeypatch):
    machine(on_stand_in)
    events, start_build, baselines = [], LocalPool.start_build, on_stand_in.baselines
    monkeypatch.setattr(LocalPool, "start_build", lambda pool, job: events.append(job.kind) or start_build(pool, job))
    monkeypatch.setattr(on_stand_in, "baselines", lambda *given: events.append("baselines") or baselines(*given))
    wrong, right = stand_in_kernel("return x * 2"), stand_in_kernel()
    constant, broken = task_of("x * 0"), task_of("x.nothing()")
    judged = judge_pairs([(LEAKY, wrong), (broken, right), (constant, right), (LEAKY, right)], 60, None)
    assert next(judged)[0].status == "incorrect"
    assert events.count("evaluate") == 3 + 1 and "baselines" not in events  # three builds ahead, and one submission
    rest = [(verdict.status, bool(verdict.environment)) for verdict, _ in judged]
    assert rest == [("bad_task", False), ("bad_task", True), ("passed", True)] and events.count("baselines") == 1


def test_a_model_is_asked_while_the_gpu_is_busy(search, endpoint, tmp_path):
    class Slow(RemotePool):
        def submit(self, job):
            if job.kind != "evaluate" or len(endpoint.requests) >= 3:
                return super().submit(job)
            held.append((job, future := Future()))
            return future

    def answer(_):
        if len(endpoint.requests) == 3:
            overlapped.append(len(held))
            for job, future in held:
                future.set_result(search.pool.perform(job))
        return replies(50)[0]

    held, overlapped, endpoint.improvise = [], [], answer
    search(write_tasks(tmp_path / "t", a="x", b="x + 1", c="x + 2"), attempts=1, concurrency=1, pool=Slow())
    assert overlapped[0] >= 1


def test_memory_that_another_process_holds_leaves_the_attempt_waiting(
    machine, on_stand_in, leaky_file, tmp_path, monkeypatch
):
    machine(on_stand_in)
    monkeypatch.setattr(job_dispatcher, "MEMORY_REST_SECONDS", 0)
    monkeypatch.setattr(job_dispatcher, "MEMORY_PATIENCE_SECONDS", 0)
    body = f"""if os.path.exists({str(crowded_flag())!r}) and x.device.type == "cpu":
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB")
return x.maximum(0.1 * x)"""
    seed = write_kernel(tmp_path / "seed", stand_in_kernel(body))
    crowded_flag().touch()
    try:
        part = kernelkiln.run(leaky_file, tmp_path / "run", attempts=0, seeds=seed).task("leaky")
        with pytest.raises(SetupError, match="Another process holds 100%"):
            kernelkiln.evaluate(leaky_file, seed)
    finally:
        crowded_flag().unlink()
    assert part.attempts[0].status == "needs_build" and "Another process holds" in part.stopped
    assert kernelkiln.run([], tmp_path / "run").task("leaky").winner.id == 1


def test_a_kernel_that_runs_out_of_an_empty_gpu_is_at_fault(machine, on_stand_in, leaky_file, tmp_path):
    machine(on_stand_in)
    seed = write_kernel(tmp_path / "seed", stand_in_kernel('raise torch.OutOfMemoryError("CUDA out of memory")'))
    assert kernelkiln.evaluate(leaky_file, seed).status == "crashed"


@pytest.mark.parametrize(("cause", "times"), [("memory_taken", 2), ("machine", 2)])
def test_a_transient_failure_costs_nothing(search, monkeypatch, cause, times):
    monkeypatch.setattr(job_dispatcher, "MEMORY_REST_SECONDS", 0)
    run = search(seeds=[outcome(50), outcome(60)], attempts=0, pool=FailingPool("evaluate", cause, times))
    assert [attempt.status for attempt in run.attempts] == ["passed"] * 2


def test_a_task_that_the_machine_fails_does_not_stop_the_others(search, endpoint, tmp_path):
    class Failing(RemotePool):
        def prepare(self, job):
            return jobs.JobFailed(cause="machine", reason="Trouble.") if job.task.name == "a" else super().prepare(job)

    endpoint.script(*replies(50))
    with pytest.raises(SetupError, match="Trouble"):
        search(write_tasks(tmp_path / "t", a="x", b="x + 1"), attempts=1, pool=Failing())
    assert kernelkiln.open_run(tmp_path / "run").task("b").winner


@pytest.mark.parametrize(
    ("kind", "cause"), [("diagnose", "missing_tool"), ("diagnose", "machine"), ("tune", "machine")]
)
def test_the_search_goes_on_without_tuning_or_profiles(search, endpoint, tmp_path, kind, cause):
    endpoint.improvise = lambda _: replies(50, tunable=True)[0]
    tasks = write_tasks(tmp_path / "t", **{f"t{n}": f"x + {n}" for n in range(12)})
    for attempts in (1, 2):
        run = search(tasks, attempts=attempts, pool=FailingPool(kind, cause))
    assert len(endpoint.requests) == 24 and all(part.winner for part in run.tasks.values())
    assert sum("without Nsight Compute" in note for note in search.notes) == (cause == "missing_tool")


def test_a_seed_that_cannot_be_built_here_waits_and_holds_up_nothing(search, endpoint):
    endpoint.script(*replies(50))
    run = search(seeds=[outcome(40)], attempts=1, pool=FailingPool("evaluate", "missing_tool", 1))
    assert [attempt.status for attempt in run.attempts] == ["needs_build", "passed"]


@pytest.mark.parametrize(("change", "judged"), [({}, 0), ({"built_with": "1.0"}, 1), ({"built_for": (8, 0)}, 1)])
def test_a_failed_build_is_tried_again_only_with_another_compiler_or_target(search, change, judged):
    class Refusing(RemotePool):
        def evaluate(self, job):
            built = {"built_for": (9, 0), "built_with": real().baselines.environment.nvrtc} | change
            return jobs.Judged(verdicts={0: Verdict(status="compile_error", reason="", **built)})

        def perform(self, job):
            return (
                super().perform(job) if job.kind not in self.kinds else jobs.JobFailed(cause="missing_tool", reason="")
            )

    search(seeds=[outcome(40)], attempts=0, pool=Refusing())
    search()
    assert search.pool.kinds.count("evaluate") == judged
