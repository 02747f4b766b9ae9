"""An export carries binaries for the GPUs that are named, and tests itself on an architecture that was not judged."""

import secrets
import subprocess
import warnings

import pytest
import torch
from exported import compiled, falls_back, on_stand_in_gpu, run_self_test, run_without_kernelkiln
from samples import LEAKY, REAL_RUN, kernel, stand_in_kernel, task_of

import kernelkiln
from kernelkiln.errors import InputError

ON_A_STAND_IN = """
import exported, pathlib, types
written = types.SimpleNamespace(folder=pathlib.Path(folder).parent, package=pathlib.Path(folder).name)
(package := exported.on_stand_in_gpu(written, "tested_export")).gpu.capability = (8, 0)
exported.self_test_on_the_cpu(package)
"""


def on_another_architecture(written, child=None):
    """`child` replaces the script of the self-test's process."""
    package = on_stand_in_gpu(written, f"other_{secrets.token_hex(4)}")
    package.gpu.capability = (8, 0)
    checks = getattr(package, package.OPERATIONS[0]) and package._kiln.other_architectures
    checks.CHILD = child or checks.CHILD.replace("spec.loader.exec_module(sys.modules[spec.name])", ON_A_STAND_IN)
    return package


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("KERNELKILN_CACHE", str(tmp_path / "cache"))


def test_a_kernel_that_passes_runs_and_is_not_tested_again(write):
    written, x = write(LEAKY, stand_in_kernel()), torch.randn(64, 129)
    for child in (None, "raise SystemExit('tested again')"):
        package = on_another_architecture(written, child)
        with pytest.warns(package.UnmeasuredWarning, match=r"capability 9\.0, and not at this GPU's 8\.0\. It passed"):
            package.leaky.leaky(x)
        assert len(package.gpu.launched) == 1
    (package := on_another_architecture(written, child)).gpu.capability = (12, 0)
    falls_back(package, lambda: package.leaky.leaky(x), "12.0, where its self-test failed: tested again")


def test_a_kernel_that_is_wrong_there_never_runs_in_the_callers_process(write):
    package = on_another_architecture(write(LEAKY, stand_in_kernel("return 2 * x")))
    y = falls_back(package, lambda: package.leaky.leaky(-torch.ones(64, 129)), "self-test failed: WrongOutput: forward")
    assert torch.equal(y, torch.full((64, 129), -0.1)) and not package.gpu.launched


@pytest.mark.parametrize(
    ("child", "reason"),
    [
        ("import os; os._exit(11)", "it ended with status 11"),
        ("import time; time.sleep(30)", "it did not end in 1 s"),
        ("import json, sys; open(json.loads(sys.argv[1])[3], 'w').write('[]')", "too little memory was free"),
    ],
)
def test_without_a_pass_pytorch_runs_eager_and_compiled(write, monkeypatch, child, reason):
    package = on_another_architecture(write(task_of("x.mul_(2)"), stand_in_kernel("return x.mul_(2)")), child)
    package._kiln.other_architectures.TEST_SECONDS = 1
    assert falls_back(package, lambda: package.made.made(torch.ones(64, 129)), reason).mean() == 2
    monkeypatch.delattr(subprocess, "run")  # one try is all
    package.set_strict(False)
    with warnings.catch_warnings(action="ignore"):
        assert compiled(package.made.Model())(torch.ones(64, 129)).mean() == 2
    assert not package.gpu.launched


def test_the_packages_own_test_saves_the_wait(write):
    written = write(LEAKY, stand_in_kernel())
    assert run_self_test(on_another_architecture(written), "leaky")
    package = on_another_architecture(written, "raise SystemExit")
    with pytest.warns(package.UnmeasuredWarning):
        package.leaky.leaky(torch.ones(64, 129))


def architectures(written):
    return sorted(folder.name for folder in (written.folder / written.package).glob("*/cubins/*"))


def test_an_export_carries_cubins_for_the_named_gpus(write):
    written = write(LEAKY, kernel(), gpus=["a100", "12.0", "H200"])
    assert architectures(written) == ["sm_120a", "sm_80", "sm_90a"]
    assert "carries binaries for NVIDIA A100, but was not judged there" in (written.folder / "README.md").read_text()
    with pytest.raises(InputError, match="Unknown GPU T1000"):
        write(LEAKY, kernel(), gpus="T1000")


def test_a_kernel_that_needs_hopper_is_exported_without_the_others(write):
    source = kernel().files["kernel.cu"].replace("{", '{ asm volatile("wgmma.fence.sync.aligned;");', 1)
    written = write(LEAKY, kernel(cuda=source), gpus=["A100"])
    assert architectures(written) == ["sm_90a"]
    assert any("no binaries for NVIDIA A100" in note and "wgmma" in note for note in written.notes), written.notes


@pytest.mark.gpu
@pytest.mark.essential
def test_on_a_gpu_a_right_kernel_runs_and_one_that_crashes_does_no_harm(tmp_path):
    written = kernelkiln.export(REAL_RUN, tmp_path / "winners", ["softmax", "huber"], test=False, allow_slower=True)
    here = f"capability={torch.cuda.get_device_capability()}"
    for file in written.folder.glob("winners/*/verified.py"):
        file.write_text(file.read_text().replace(here, "capability=(7, 5)"))
    for file in written.folder.glob("winners/huber/**/model.py"):
        crash = "torch.ones(1, device='cuda')[torch.tensor([9], device='cuda')].item()"
        file.write_text(f"{file.read_text()}\nModelNew.forward = lambda *_: {crash}\n")
    script = """
import warnings, torch, winners
x = torch.rand(128, 512, device="cuda")
with warnings.catch_warnings(record=True, action="always") as caught:
    torch.testing.assert_close(winners.softmax.softmax(x), x.softmax(1))
    assert winners.huber.huber(*[torch.ones(128, 512, device="cuda")] * 2).item() == 0
print(*(warning.message for warning in caught))
"""
    output = run_without_kernelkiln(script, written.folder, cwd=written.folder)
    assert "It passed its self-test here" in output and "where its self-test failed" in output, output
