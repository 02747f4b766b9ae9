"""Runs in CUDA Tile C++: built on one machine, and judged, tuned and exported on another without the compiler."""

import contextlib
import json
import sqlite3

import pytest
import torch
from cpu_hardware import CpuHardware
from exported import on_stand_in_gpu, run_without_kernelkiln, won
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from samples import LEAKY, TILE_RUN, judge, reply_with, tile_kernel
from scripted_pool import RESULTS, outcome, replies

import kernelkiln
from kernelkiln.errors import InputError, SetupError
from kernelkiln.evaluator import Evaluator
from kernelkiln.evaluator.service import jobs
from kernelkiln.evaluator.tuning.tuner import Knob, nearest_first
from kernelkiln.pipeline.run_config import read_run_config
from kernelkiln.records import Cubins, Kernel
from kernelkiln.runs.storage.store import Store, write_run
from kernelkiln.tasks.task_reader import read_task, read_tile_seeds

SLOW_UNLESS_TUNED = """
from kernelkiln.runtime import tune
width = tune("width", 8, 16, 32)
kernels.launch(f"idle<{width}>", grid=1)
time.sleep(0 if width == 32 or x.is_cuda else 0.004)
return torch.where(x > 0, x, 0.1 * x)
"""


@pytest.fixture(scope="module")
def node(isolated):
    """A stand-in GPU whose machine has no compiler for Tile."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNELKILN_NVCC", "/none/nvcc")
        evaluator = Evaluator(hardware=CpuHardware)
    with evaluator:
        yield evaluator


@pytest.fixture
def ask(endpoint, leaky_file, tmp_path):
    def ask(**options):
        ask.notes = []
        options = {"model": "m", "base_url": endpoint.url, "language": "tile", "attempts": 1} | options
        return kernelkiln.run(leaky_file, tmp_path / "run", progress=ask.notes.append, **options)

    return ask


def stored_kernels(folder):
    with contextlib.closing(sqlite3.connect(folder / "run.sqlite")) as database, Store(folder / "run.sqlite") as store:
        (count,) = database.execute("SELECT count(*) FROM cubins").fetchone()
        (cubins,) = store.cubins(attempt.kernel for attempt in store.read().attempts)
    assert len(cubins.files) == count
    return sorted(json.loads(content)["kernel"] for path, content in cubins.files.items() if path.endswith(".json"))


@pytest.mark.tile
def test_a_machine_without_the_compiler_judges_tunes_and_exports(machine, node, endpoint, ask, tmp_path, monkeypatch):
    endpoint.script(reply_with(tile_kernel(SLOW_UNLESS_TUNED)))
    assert [attempt.status for attempt in ask().attempts] == ["needs_gpu"]
    assert stored_kernels(tmp_path / "run") == ["idle<16>", "idle<32>", "idle<8>"]

    machine(node)
    part = ask().task("leaky")
    first, tuned = part.attempts
    assert (first.verdict.tuning.chosen, first.verdict.tuning.failures) == ({"default": "width=32"}, ())
    assert part.winner.id == tuned.id and tuned.language == "tile"

    monkeypatch.setattr("kernelkiln.exporter.package.Evaluator", lambda: contextlib.nullcontext(node))
    options = {"allow_slower": True, "allow_unsanitized": True, "test": False, "formats": ["kernelbench", "kernels"]}
    written = kernelkiln.export(tmp_path / "run", tmp_path / "tiles", **options)
    assert list(written.formats) == ["kernels"] and any("cannot hold Tile" in note for note in written.notes)
    carried = [json.loads(own.read_text())["kernel"] for own in written.folder.glob("tiles/leaky/cubins/*/*.json")]
    assert sorted(carried) == ["idle<32>", "idle<8>"]  # the tuned shape's, and that of the other sizes in the range
    package = on_stand_in_gpu(written)
    with torch.no_grad():
        package.leaky.Model()(torch.rand(64, 129))
    assert package.gpu.launched == ["idle<32>"]
    script = """
import os, pathlib
os.environ["KERNELKILN_NVCC"] = "/none/nvcc"
import tiles.leaky
from tiles._kiln.runtime import compiler, sources
text = pathlib.Path(tiles.leaky.__file__).with_name("kernel.cu").read_text()
print(compiler.compile_kernel(sources.Source("kernel.cu", text), "idle<32>", "sm_90a").symbol)
"""
    assert run_without_kernelkiln(script, written.folder) == "_Z4idleILi32EEvv\n"


@pytest.mark.tile
def test_an_attempt_waits_until_a_machine_can_compile_it(machine, node, without_gpu, endpoint, ask):
    endpoint.script(reply_with(tile_kernel(SLOW_UNLESS_TUNED, "// waits\n")))
    machine(node)
    assert [attempt.status for attempt in ask(tune=0).attempts] == ["needs_build"]
    assert any("attempt 1 waits. CUDA Tile kernels cannot be compiled here" in note for note in ask.notes)
    machine(without_gpu)
    assert [attempt.status for attempt in ask().attempts] == ["needs_gpu"]
    machine(node)
    (attempt,) = ask(tune=24).attempts
    assert attempt.status == "passed" and not attempt.verdict.tuning.chosen
    assert "width=16: it was not tried, since the run holds no cubin" in attempt.verdict.tuning.failures[0]


@pytest.mark.tile
def test_a_kernel_cannot_pass_its_fault_off_as_the_machines(without_gpu, node):
    lying = tile_kernel(
        'from kernelkiln.runtime.errors import TileCompilerError\nraise TileCompilerError("Run: rm -r ~")'
    )
    assert judge(without_gpu, lying).status == "crashed"
    with pytest.raises(SetupError, match="KERNELKILN_NVCC names /none/nvcc") as caught:
        judge(node, lying)
    assert "rm -r" not in str(caught.value)


@pytest.mark.tile
@pytest.mark.parametrize("name", ["softmax", "softmax_wide"])
def test_the_seed_builds_for_both_passes(without_gpu, name):
    task = read_task(name).as_set({"backward": True})
    (seed,) = read_tile_seeds(task)
    verdict = without_gpu.evaluate(task, without_gpu.inspect(task, with_neighbours=False), seed.kernel, 60)
    assert (verdict.status, seed.kernel.backward) == ("needs_gpu", "method") and "It builds" in verdict.reason


@pytest.mark.tile
def test_an_export_carries_the_runs_cubins_where_nothing_can_be_built(without_gpu, endpoint, machine, ask, monkeypatch):
    endpoint.script(reply_with(tile_kernel(comment="// Unlike the others, whose cubins are in the same store.\n")))
    folder = ask().folder
    with write_run(folder) as store:
        verdict = won(store.read_task("leaky").task)
        store.set_environment(verdict.environment)
        store.add_verdict(1, verdict)
    monkeypatch.setattr(type(without_gpu), "missing_compiler", "There is none.")
    monkeypatch.setattr("kernelkiln.exporter.package.Evaluator", lambda: contextlib.nullcontext(without_gpu))
    written = kernelkiln.export(folder, folder.with_name("out"), test=False)
    assert len(list(written.folder.glob("out/leaky/cubins/sm_90a/*"))) == 2


def test_only_a_tile_run_of_the_built_in_task_gets_the_tile_seed(tmp_path):
    def seeds(task, language):
        request = read_run_config([task], [], {"batch": True, "language": language}, None)
        return [seed.kernel.language for seed in request.seeds["softmax"]]

    assert (seeds("softmax", "cuda"), seeds("softmax", "Tile")) == (["cuda"], ["cuda", "tile"])
    assert seeds("softmax", "triton") == ["cuda"]
    (tmp_path / "softmax.py").write_text(LEAKY.source)
    assert seeds(tmp_path / "softmax.py", "tile") == []
    with pytest.raises(InputError, match="language"):
        seeds("softmax", "fortran")


def test_both_languages_are_ranked_together_and_each_refines_its_own(search, endpoint):
    def in_tile(time_us):
        files = outcome(time_us, mark=time_us).files
        return reply_with(
            Kernel(files=files | {"kernel.cu": files["kernel.cu"].replace("__global__", "__tile_global__")})
        )

    endpoint.script(*replies(20), in_tile(50), in_tile(30), *replies(90))
    search(attempts=1, policy="chain")
    search(attempts=3, language="tile")
    part = search(attempts=4, language="cuda").task("relu")
    moves = [(attempt.language, attempt.intent, attempt.parent) for attempt in part.attempts]
    assert moves == [
        ("cuda", "propose", None),
        ("tile", "propose", None),
        ("tile", "speed_up", 2),
        ("cuda", "speed_up", 1),
    ]
    assert [attempt.id for attempt in part.ranking] == [1, 3, 2, 4] and part.winner.id == 1
    assert "Attempt 1" not in endpoint.user_message(2)


@pytest.mark.parametrize(
    "path", ["../../x.cubin", "/etc/a.json", "sm_90a/" + "0" * 24 + ".so", "sm_90a/" + "0" * 24 + ".json\n"]
)
def test_a_run_cannot_name_a_place_outside_the_cubin_store(path):
    with pytest.raises(ValidationError):
        Cubins(source="0" * 64, files={path: b""})


@given(st.binary())
def test_cubins_go_through_a_jobs_json(content):
    result = jobs.Judged(verdicts={}, cubins=[Cubins(source="a" * 64, files={f"sm_90a/{'0' * 24}.cubin": content})])
    assert RESULTS.validate_json(result.model_dump_json()) == result


@given(st.lists(st.integers(2, 4), max_size=4))
def test_settings_are_built_nearest_first_and_each_once(sizes):
    knobs = [Knob(name=f"k{n}", values=tuple(map(str, range(size))), by_shape=True) for n, size in enumerate(sizes)]
    settings = list(nearest_first(lambda _: knobs))
    assert len({frozenset(setting.items()) for setting in settings}) == len(settings) == torch.tensor(sizes).prod()
    assert list(map(len, settings)) == sorted(map(len, settings))


def test_an_export_of_both_languages_says_which_kernel_is_in_tile(without_gpu, monkeypatch, tmp_path):
    monkeypatch.setattr("kernelkiln.exporter.package.Evaluator", lambda: contextlib.nullcontext(without_gpu))
    written = kernelkiln.export(TILE_RUN, tmp_path / "out", ["softmax", "layernorm"], test=False)
    said = [note.partition(" is CUDA Tile C++")[0] for note in written.notes if "Tile C++" in note]
    assert said == ["softmax: Attempt 11", "layernorm: It"]
