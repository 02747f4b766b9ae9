import contextlib
import functools
import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from browsers import browser_path
from cpu_hardware import CpuHardware, NoGpu, buffer_folder
from fake_endpoint import FakeEndpoint
from hypothesis import settings
from samples import CAN_CONFINE, LEAKY_SOURCE, with_made_up_baselines, write_kernel
from scripted_pool import RemotePool, write_tasks

from kernelkiln import open_run
from kernelkiln.cli import main
from kernelkiln.evaluator import Evaluator
from kernelkiln.evaluator.confinement.protections import PROTECTIONS
from kernelkiln.pipeline.start import advance

# Tests that use these start worker processes or a browser, so the quick tier leaves them out.
SLOW_FIXTURES = {"without_gpu", "on_stand_in", "on_gpu", "verdict_of", "optimize", "browser"}
SLOW_MARKERS = {"gpu", "tile", "server", "browser"}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# A GPU machine may lack Playwright, which these import.
collect_ignore = [] if importlib.util.find_spec("playwright") else ["runs/browser"]


@functools.cache
def has_gpu():
    return torch.cuda.is_available()


@functools.cache
def why_no_tile():
    from kernelkiln.runtime import ToolchainError
    from kernelkiln.runtime.nvcc import find_nvcc

    try:
        find_nvcc()
    except ToolchainError as error:
        return str(error)


def pytest_addoption(parser):
    parser.addoption("--real-weights", action="store_true", help="Also take a pretrained model through optimize.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES & set(item.fixturenames) or SLOW_MARKERS & {marker.name for marker in item.iter_markers()}:
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("tile") and why_no_tile():
        pytest.skip(why_no_tile())
    if item.get_closest_marker("real_weights") and not item.config.getoption("--real-weights"):
        pytest.skip("needs --real-weights")
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("browser") and not browser_path():
        pytest.skip("needs Chromium or Chrome on PATH")


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test sees the user's key, endpoint or cache."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("OPENAI_", "KERNELKILN_"))]:
            if name != "KERNELKILN_NVCC":
                patch.delenv(name)
        patch.setenv("KERNELKILN_CACHE", str(tmp_path_factory.mktemp("cache")))
        # The tests' tensors are small, and idle threads spin on cores that other tests need.
        patch.setenv("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)
        # Workers import the stand-in for a GPU from here.
        patch.setenv("KERNELKILN_READABLE", str(Path(__file__).parent))
        if not CAN_CONFINE:
            patch.setenv("KERNELKILN_UNCONFINED", ",".join(PROTECTIONS))
        buffer_folder().mkdir()
        yield
        shutil.rmtree(buffer_folder())


@pytest.fixture(scope="session")
def without_gpu(isolated):
    with Evaluator(hardware=NoGpu) as evaluator:
        yield evaluator


@pytest.fixture(scope="session")
def on_stand_in(isolated):
    with Evaluator(hardware=CpuHardware) as evaluator:
        yield evaluator


@pytest.fixture(scope="session")
def on_gpu(isolated):
    with Evaluator() as evaluator:
        yield evaluator


@pytest.fixture(params=["on_stand_in", pytest.param("on_gpu", marks=pytest.mark.gpu)])
def verdict_of(request):
    """Judges a kernel on the CPU stand-in, and again on a GPU. No baseline is measured."""
    evaluator = request.getfixturevalue(request.param)

    def verdict_of(kernel, task):
        facts = evaluator.inspect(task, with_neighbours=False)
        return evaluator.evaluate(task, facts, kernel, 60, with_made_up_baselines(evaluator, facts))

    return verdict_of


@pytest.fixture(scope="session")
def emulate_once(without_gpu):
    """Runs and commands meet the same few kernels again and again, and emulating one always gives one verdict."""
    emulate, verdicts = without_gpu._emulator.verdict, {}

    def emulate_once(*arguments):
        if (key := repr(arguments)) not in verdicts:
            verdicts[key] = emulate(*arguments)
        return verdicts[key]

    return emulate_once


@pytest.fixture
def machine(monkeypatch, without_gpu, emulate_once):
    """Gives runs and commands an evaluator that has already started: at first one without a GPU."""
    importlib.import_module("kernelkiln.exporter.package")  # imported later, it would keep this test's evaluator

    def move_to(evaluator):
        for module in ("evaluator.service.local_pool", "pipeline.dry_run", "evaluator"):
            monkeypatch.setattr(f"kernelkiln.{module}.Evaluator", lambda *_, **__: contextlib.nullcontext(evaluator))

    monkeypatch.setattr(without_gpu._emulator, "verdict", emulate_once)
    move_to(without_gpu)
    return move_to


@pytest.fixture
def endpoint():
    with FakeEndpoint().serving() as server:
        yield server


@pytest.fixture
def search(endpoint, tmp_path):
    """Runs tasks against the scripted endpoint and pool. Its `notes` and `pool` are those of the last call."""

    def search(tasks=None, out="run", seeds=(), pool=None, watch=None, **options):
        search.notes, search.pool = [], pool or RemotePool()
        tasks = write_tasks(tmp_path / "one", relu="x.relu()") if tasks is None else tasks
        seeds = [write_kernel(Path(tempfile.mkdtemp(dir=tmp_path), "seed"), seed) for seed in seeds]
        options = {"model": "m", "base_url": endpoint.url} | options
        hooks = {"progress": search.notes.append, "open_pool": lambda *_: search.pool, "watch": watch}
        advance(tasks, tmp_path / out, options, seeds, **hooks)
        return open_run(tmp_path / out)

    return search


@pytest.fixture
def leaky_file(tmp_path):
    file = tmp_path / "leaky.py"
    file.write_text(LEAKY_SOURCE)
    return file


@pytest.fixture
def command(machine, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["kernelkiln", *map(str, arguments)])
        with pytest.raises(SystemExit) as leaving:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=leaving.value.code, out=out, err=err)

    return command
