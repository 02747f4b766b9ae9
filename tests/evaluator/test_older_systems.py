"""Systems with an older Landlock, or none. The caller is told a lower version, and workers then use only that."""

import subprocess
import sys

import pytest
from cpu_hardware import NoGpu
from samples import LEAKY, judge, kernel, needs_sandbox, stand_in_kernel, write_kernel

from kernelkiln import InputError, SetupError
from kernelkiln.evaluator import Evaluator
from kernelkiln.evaluator.confinement import landlock
from kernelkiln.evaluator.confinement.protections import allowed_gaps
from kernelkiln.evaluator.doctor.checks import check_machine
from kernelkiln.prompts.render import ONE_FILE_EXAMPLES
from kernelkiln.tasks.kernel_reader import read_kernel

pytestmark = [needs_sandbox, pytest.mark.slow]
WITHOUT_LANDLOCK = "reads,writes,processes"


def evaluator_under(abi, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(landlock, "abi_version", lambda: abi)
        return Evaluator(hardware=NoGpu, **options)


@pytest.fixture(scope="module")
def linux_5_15():
    with evaluator_under(1) as evaluator:
        yield evaluator


@pytest.fixture(scope="module")
def gvisor():
    with evaluator_under(0) as evaluator:
        yield evaluator


def test_landlock_abi_1_holds_with_seccomps_help(linux_5_15):
    assert linux_5_15.confinement_gaps == []
    assert judge(linux_5_15, kernel()).emulated


def test_triton_builds_under_landlock_abi_1(linux_5_15):
    pytest.importorskip("triton")
    verdict = judge(linux_5_15, read_kernel(ONE_FILE_EXAMPLES / "with_triton.py"))
    assert verdict.status == "needs_gpu", verdict.reason


def test_nothing_is_emptied_or_signalled_under_landlock_abi_1(linux_5_15, tmp_path):
    (mine := tmp_path / "mine").write_text("kept")
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        for line in (
            f"os.truncate({str(mine)!r}, 0)",
            f"os.open({str(mine)!r}, os.O_TRUNC | 3)",
            f"os.kill({other.pid}, 9)",
            f"__import__('fcntl').fcntl(1, 8, {other.pid})",
        ):
            assert "PermissionError" in judge(linux_5_15, stand_in_kernel(line)).reason
        other.communicate(b"\n")
    assert other.returncode == 0 and mine.read_text() == "kept"


def test_without_landlock_nothing_runs_until_each_gap_is_named(gvisor, monkeypatch):
    for allowed in ("", "reads,writes"):
        monkeypatch.setenv("KERNELKILN_UNCONFINED", allowed)
        with pytest.raises(SetupError, match=f"KERNELKILN_UNCONFINED={WITHOUT_LANDLOCK}$"):
            gvisor.inspect(LEAKY)
    monkeypatch.setenv("KERNELKILN_UNCONFINED", "Reads, writes processes")
    assert judge(gvisor, kernel()).status == "needs_gpu"


def test_a_run_is_refused_before_a_request_is_sent(gvisor, machine, command, endpoint, leaky_file, tmp_path):
    machine(gvisor)
    done = command("run", leaky_file, "--out", "run", "--model", "m", "--base-url", endpoint.url)
    assert done.status == 3 and "KERNELKILN_UNCONFINED" in done.err and not endpoint.requests
    done = command("eval", leaky_file, write_kernel(tmp_path / "kernel", kernel()))
    assert done.status == 3 and "KERNELKILN_UNCONFINED" in done.err


def test_the_users_own_task_can_be_inspected_anywhere():
    with evaluator_under(0, own_tasks=True) as evaluator:
        assert evaluator.inspect(LEAKY).shapes
        with pytest.raises(SetupError, match="KERNELKILN_UNCONFINED"):
            judge(evaluator, kernel())


def test_doctor_says_what_holds(monkeypatch):
    monkeypatch.setattr(landlock, "abi_version", lambda: 0)
    monkeypatch.setenv("KERNELKILN_UNCONFINED", "writes")
    states = {
        check.name.removeprefix("confined "): check.state for check in check_machine() if "confined" in check.name
    }
    assert states == {"reads": "broken", "writes": "absent", "metadata": "ok", "processes": "broken", "network": "ok"}


def test_a_gap_that_has_no_such_name_is_an_error(monkeypatch):
    monkeypatch.setenv("KERNELKILN_UNCONFINED", "1")
    with pytest.raises(InputError, match="any of these names: reads,writes"):
        allowed_gaps()
