"""A kernel that is built with one cache is judged with another, and nothing is compiled there."""

import pickle

import pytest
from cpu_hardware import CpuHardware, buffer_folder
from samples import HOST_EXTENSION, LEAKY, TRITON, kernel, module_kernel, stand_in_kernel, tile_kernel, triton_cubins

from kernelkiln.evaluator import Evaluator
from kernelkiln.evaluator.building.build_queue import BuildArtifacts, BuildQueue
from kernelkiln.evaluator.building.cache import read_folder
from kernelkiln.evaluator.building.extension_builds import ExtensionBuilds


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory, on_stand_in):
    with pytest.MonkeyPatch.context() as patch:
        own = buffer_folder()
        patch.setenv("KERNELKILN_CACHE", str(tmp_path_factory.mktemp("elsewhere")))
        (link := buffer_folder()).symlink_to(own)
        evaluator = Evaluator(hardware=CpuHardware)
    with evaluator:
        yield evaluator
    link.unlink()


@pytest.fixture
def send(on_stand_in, elsewhere, monkeypatch):
    facts = on_stand_in.inspect(LEAKY)

    def send(kernel):
        artifacts = pickle.loads(pickle.dumps(on_stand_in.builds.pack(LEAKY, facts, kernel, 60)))
        monkeypatch.delattr(BuildQueue, "build")
        monkeypatch.delattr(ExtensionBuilds, "_compile")
        elsewhere.builds.unpack(LEAKY, kernel, 60, artifacts)
        return artifacts

    send.judge = lambda kernel: elsewhere.evaluate(LEAKY, facts, kernel, 60)
    return send


def test_a_native_kernel(send, on_stand_in, elsewhere):
    (key,) = send(own := stand_in_kernel()).cubins
    here, there = (read_folder(evaluator.builds.cache / "cubins") for evaluator in (on_stand_in, elsewhere))
    assert there[key] == here[key] and send.judge(own).status == "passed"


def test_a_compile_error(send):
    send(own := kernel(cuda="__global__ void leaky() { unknown(); }"))
    assert send.judge(own).status == "compile_error"


def test_an_extension(send):
    send(own := module_kernel(HOST_EXTENSION.replace("END", "")))
    assert send.judge(own).status == "passed"


def test_an_extension_that_fails_to_build_is_not_built_again_for_its_score(send, elsewhere):
    source = (
        "from torch.utils.cpp_extension import load_inline\nload_inline('a', 'int b = c;', no_implicit_headers=True)"
    )
    send(own := module_kernel(source))
    score = elsewhere.score(LEAKY, elsewhere.inspect(LEAKY), own, 60)
    assert not score.compiled and "main.cpp" in score.reason


def test_triton(send, elsewhere):
    pytest.importorskip("triton")
    send(own := module_kernel(TRITON))
    assert triton_cubins(elsewhere, own) >= 2


@pytest.mark.tile
def test_tile(send, elsewhere):
    assert send(own := tile_kernel()).tile == elsewhere.builds.cubin_store.take(own) != ()


def test_artifacts_from_another_toolchain_are_dropped(elsewhere):
    own, refusal = stand_in_kernel("return x.maximum(x * 0.1)"), ("compile_error", "Not with that compiler.", None)
    elsewhere.builds.unpack(LEAKY, own, 60, BuildArtifacts("another", refusal, None, {}, {}, {}, ()))
    assert elsewhere.evaluate(LEAKY, elsewhere.inspect(LEAKY), own, 60).status == "passed"
