"""Choosing a GPU to build for or to work on, and what prompts say that it has."""

import functools
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelkiln import InputError
from kernelkiln.evaluator.gpu import known_gpus
from kernelkiln.evaluator.gpu.known_gpus import LIMITS, known_gpu, nvrtc_capabilities
from kernelkiln.evaluator.service import devices
from kernelkiln.evaluator.service.devices import Device, choose_devices
from kernelkiln.pipeline.run_toml import choose_settings
from kernelkiln.prompts.render import PromptContext, PromptRenderer
from kernelkiln.runtime import CompileError, DeviceFacts
from kernelkiln.runtime.compiler import compile_kernel
from kernelkiln.runtime.sources import Source
from kernelkiln.tasks.task_reader import read_task, read_task_seeds

# What a prompt may offer, and a statement that compiles only where the GPU has it.
FEATURES = {
    "__reduce_max_sync": "*y = __reduce_max_sync(~0u, *y);",
    "max.NaN.f32": 'asm volatile("{.reg .f32 a; max.NaN.f32 a, a, a;}");',
    "mbarrier": 'asm volatile("mbarrier.inval.shared.b64 [%0];" :: "r"(*y));',
    "cuda_pipeline.h": 'asm volatile("cp.async.commit_group;");',
    "TensorMap": 'asm volatile("cp.async.bulk.commit_group;");',
    "cluster": 'asm volatile("barrier.cluster.arrive;");',
    "wgmma": 'asm volatile("wgmma.fence.sync.aligned;");',
    "tcgen05": 'asm volatile("tcgen05.fence::before_thread_sync;");',
}


def compiles(statement, gpu):
    source = Source("k.cu", f"__global__ void k(unsigned* y) {{ {statement} }}")
    try:
        return bool(compile_kernel(source, "k", DeviceFacts(**gpu.model_dump()).arch))
    except CompileError:
        return False


@pytest.fixture(scope="module")
def prompt_for(without_gpu):
    task = read_task("linear_gelu")
    brief = functools.partial(PromptContext, "propose", task, without_gpu.inspect(task, with_neighbours=False))
    return lambda gpu: (found := PromptRenderer().render(brief(gpu))).system + found.user


@pytest.mark.parametrize("capability", ["7.5", "8.6", "9.0", "10.3", "11.0", "12.0"])
def test_a_prompt_offers_just_what_nvrtc_builds_for_the_gpu(prompt_for, capability):
    text = prompt_for(gpu := known_gpu(capability))
    assert {name for name in FEATURES if name in text} == {name for name, use in FEATURES.items() if compiles(use, gpu)}
    assert ("TMA" in text) == ("TensorMap" in text)


def test_a_prompt_gives_no_count_of_sms_that_was_only_assumed(prompt_for):
    assert "132 SMs" in prompt_for(known_gpu("H100"))
    assert f"{known_gpus.ASSUMED_SMS} SMs" not in prompt_for(known_gpu("9.0"))


def test_every_capability_that_nvrtc_builds_for_is_accepted(without_gpu):
    if without_gpu.missing_compiler:  # the list would then be our own table
        pytest.skip("needs NVRTC")
    assert len(capabilities := nvrtc_capabilities()) >= 10
    assert [known_gpu(f"{major}.{minor}").capability for major, minor in capabilities] == capabilities


@given(
    st.sampled_from(sorted(LIMITS)),
    st.sampled_from(["{}.{}", "{}{}", "sm_{}{}", "SM{}{}", " sm_{}{}a", "compute_{}{}"]),
)
def test_a_capability_is_read_however_it_is_spelled(capability, spelling):
    assert known_gpu(spelling.format(*capability)).capability == capability


@pytest.mark.parametrize(
    ("name", "phrase"), [("7.0", "does not build for"), ("T4", "such as 8.6"), ("8", "such as 8.6")]
)
def test_an_unknown_or_unsupported_gpu_is_refused(name, phrase):
    with pytest.raises(InputError, match=phrase):
        known_gpu(name)


@pytest.mark.parametrize(("number", "capability"), [(8.6, (8, 6)), (12.0, (12, 0)), (90, (9, 0))])
def test_a_capability_needs_no_quotes_in_a_run_toml(tmp_path, number, capability):
    (file := tmp_path / "run.toml").write_text(f"gpu = {number}")
    assert known_gpu(choose_settings(file, {}, None).settings.gpu).capability == capability
    assert known_gpu(number).capability == capability


def test_a_capability_newer_than_the_table_gets_the_lowest_limits(monkeypatch):
    monkeypatch.setattr(known_gpus, "nvrtc_capabilities", lambda: [(13, 0)])
    assert (known_gpu("13.0").max_threads_per_sm, known_gpu("13.0").max_shared_bytes_per_block) == (1024, 2**16)


def test_the_seed_with_a_warp_reduction_builds_for_turing(without_gpu):
    task, (seed,) = read_task("softmax_topk"), read_task_seeds("softmax_topk")
    files, _ = without_gpu.binaries(task, without_gpu.inspect(task, False), seed.kernel, 60, known_gpu("7.5"))
    assert any(name.startswith("cubins/sm_75/") for name in files)


@pytest.mark.parametrize(("order", "is_idle"), [("FASTEST_FIRST", True), ("PCI_BUS_ID", False)])
def test_different_gpus_are_numbered_in_cudas_order(monkeypatch, order, is_idle):
    busy_and_slow, idle_and_fast = Device(0, "GPU-aa", 0.9, 1, "T4"), Device(1, "GPU-bb", 0, 0, "H100")
    monkeypatch.setattr(devices, "list_devices", lambda: [busy_and_slow, idle_and_fast])
    monkeypatch.setattr(devices, "uuids_in_cuda_order", lambda: ["GPU-bb", "GPU-aa"])
    monkeypatch.setenv(devices.VISIBLE, "0")
    monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
    choice = choose_devices()
    assert choice.devices == ["0"] and (not choice.notes) == is_idle


def test_a_gpu_whose_memory_nvml_cannot_read_is_listed(monkeypatch):
    def refuse(_):
        raise LookupError

    answers = {"Count": 1, "HandleByIndex": 0, "UUID": "GPU-aa", "Name": "GB10", "ComputeRunningProcesses": []}
    nvml = {f"nvmlDeviceGet{name}": lambda *_, answer=answer: answer for name, answer in answers.items()}
    nvml |= {"nvmlInit": int, "nvmlShutdown": int, "NVMLError": LookupError, "nvmlDeviceGetMemoryInfo": refuse}
    monkeypatch.setitem(sys.modules, "pynvml", SimpleNamespace(**nvml))
    monkeypatch.delenv(devices.VISIBLE, raising=False)
    assert choose_devices([0]).devices == ["GPU-aa"]


@pytest.mark.gpu
def test_cuda_and_nvml_name_the_same_gpus():
    assert sorted(devices.uuids_in_cuda_order()) == sorted(device.uuid for device in devices.list_devices()) != []


def test_a_gpu_that_takes_one_process_is_refused_with_the_remedy(monkeypatch):
    from cuda.bindings import driver

    from kernelkiln import SetupError
    from kernelkiln.evaluator.gpu.hardware import GpuHardware

    monkeypatch.setattr(driver, "cuInit", lambda _: (0,))
    monkeypatch.setattr(
        driver, "cuDeviceGetAttribute", lambda *_: (0, driver.CUcomputemode.CU_COMPUTEMODE_EXCLUSIVE_PROCESS)
    )
    with pytest.raises(SetupError, match="nvidia-smi -c DEFAULT"):
        GpuHardware().share(1)


def test_a_driver_without_ipc_is_not_the_kernels_fault():
    from cuda.bindings import driver

    from kernelkiln import SetupError
    from kernelkiln.evaluator.gpu.hardware import GpuHardware

    (hardware := GpuHardware())._driver = SimpleNamespace(
        CUipcMemHandle=driver.CUipcMemHandle,
        CUipcMem_flags=driver.CUipcMem_flags,
        cuIpcOpenMemHandle=lambda *_: (driver.CUresult.CUDA_ERROR_INVALID_HANDLE, None),
    )
    with pytest.raises(SetupError, match="WSL"):
        hardware.open_shared("00" * 64)
