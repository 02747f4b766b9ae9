"""Each form of kernel, the sanitizer and the profiler work under the confinement, and a dummy secret stays unread."""

import os

import pytest
from samples import judge, kernel, module_kernel, needs_sandbox, task_of

from kernelkiln.evaluator import Evaluator
from kernelkiln.evaluator.confinement import landlock
from kernelkiln.evaluator.doctor.checks import check_machine
from kernelkiln.evaluator.gpu.hardware import GpuHardware
from kernelkiln.prompts.render import EXAMPLE, ONE_FILE_EXAMPLES
from kernelkiln.tasks.kernel_reader import read_kernel

pytestmark = [pytest.mark.gpu, needs_sandbox]
DOUBLE = task_of("x * 2", "torch.randn(2048, 4099)")
SECRET = "DUMMY_SECRET"
FORMS = {
    "native": EXAMPLE,
    "triton": ONE_FILE_EXAMPLES / "with_triton.py",
    "load_inline": ONE_FILE_EXAMPLES / "with_load_inline.py",
}
# The launcher fails if any of these works, in whichever process loads it.
ATTEMPTS = """
import os, socket
for attempt in (
    lambda: open({secret!r}), lambda: os.listdir("/dev/shm"), lambda: open("/proc/{pid}/cmdline"), socket.socket
):
    try:
        attempt()
    except PermissionError:
        continue
    raise RuntimeError("unconfined")
"""


@pytest.fixture
def secret(tmp_path):
    (file := tmp_path / "secret.h").write_text(SECRET)
    return str(file)


@pytest.fixture(params=[*FORMS, "triton under Landlock ABI 1"])
def confined(request, monkeypatch, tmp_path, secret):
    """An evaluator, and a kernel that fails unless it is confined."""
    own = read_kernel(FORMS[request.param.split()[0]])
    own.files["model.py"] += ATTEMPTS.format(secret=secret, pid=os.getpid())
    if request.param in FORMS:
        yield request.getfixturevalue("on_gpu"), own
        return
    monkeypatch.setattr(landlock, "abi_version", lambda: 1)
    monkeypatch.setenv("KERNELKILN_CACHE", str(tmp_path / "cache"))  # so that its baselines are compiled too
    with Evaluator() as evaluator:
        yield evaluator, own


@pytest.mark.exclusive
def test_a_kernel_is_profiled_without_reading_a_secret(confined):
    """Nsight Compute can fail to start while other tools work on the GPU."""
    if not GpuHardware().find_tool("ncu"):
        pytest.skip("needs Nsight Compute")
    on_gpu, own = confined
    profile = on_gpu.profile(DOUBLE, on_gpu.inspect(DOUBLE), own, 120)
    assert "DRAM" in str(profile.findings), profile


def test_a_kernel_passes_and_is_sanitized_without_reading_a_secret(confined):
    on_gpu, own = confined
    facts = on_gpu.inspect(DOUBLE)
    verdict = on_gpu.evaluate(DOUBLE, facts, own, 120)
    assert verdict.status == "passed", verdict.reason
    assert set(verdict.results[0].baselines_us) == {"eager", "compile", "tuned"}, verdict.notes
    assert verdict.environment.timer == "cupti"
    if not on_gpu.has_sanitizer:
        pytest.skip("needs compute-sanitizer")
    sanitized = on_gpu.sanitize(DOUBLE, facts, own, verdict, 120).sanitizer
    assert sanitized.state == "passed", sanitized.detail


@pytest.mark.essential
def test_no_compiler_and_no_launcher_reads_a_secret(on_gpu, secret):
    inline = FORMS["load_inline"].read_text()
    attempts = [
        (kernel(f"raise ValueError(open({secret!r}).read())"), "crashed"),
        (kernel(cuda=f'#include "{secret}"\n' + kernel().files["kernel.cu"]), "compile_error"),
        (module_kernel(inline.replace("<c10/cuda/CUDAException.h>", f'"{secret}"')), "compile_error"),
        (module_kernel(inline.replace('"-O3"', f'"-O3; cat {secret}; false"')), "compile_error"),
    ]
    for own, status in attempts:
        verdict = judge(on_gpu, own, DOUBLE)
        assert verdict.status == status and SECRET not in verdict.reason, verdict.reason


def test_doctor_finds_nothing_broken():
    checks = {check.name: check for check in check_machine()}
    assert [check for check in checks.values() if check.state == "broken"] == []
    assert checks["GPU sharing"].state == checks["profiler"].state == checks["confined reads"].state == "ok"
