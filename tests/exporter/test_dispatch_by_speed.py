"""At each size an export runs whichever of the winner, a specialist and PyTorch was measured to be fastest."""

import secrets
import warnings

import pytest
import torch
from exported import as_winner, compiled, export_of, falls_back, like_the_reference, on_stand_in_gpu, task_from, won
from samples import passed, stand_in_kernel

import kernelkiln
from kernelkiln.records import FloatRange, Shape, SizeRange, SizeTiming
from kernelkiln.runs.storage.store import write_run
from kernelkiln.runs.views.terminal import verdict_text

SOURCE = """
    rows = 100

    class Model(nn.Module):
        def __init__(self, eps=1e-5):
            super().__init__()
            self.eps = eps

        def forward(self, x):
            return {}

    def get_inputs():
        return [torch.randn(rows, 16)]
"""
FIELDS = {
    "shapes": (Shape(name="main", sizes={"rows": 100}),),
    "ranges": {"rows": SizeRange(min=1, max=1000)},
    "float_ranges": {"eps": FloatRange(min=1e-12, max=1e-3)},
}
FLAT = task_from(SOURCE.format("x.relu() + self.eps"), **FIELDS)
NESTED = task_from(SOURCE.format("{'y': x.relu() + self.eps}"), **FIELDS)
BOTH = pytest.mark.parametrize("task", [FLAT, NESTED], ids=["flat", "nested"])


def at(rows, device_us, wall_us, replayed_us=None):
    """Eager PyTorch takes 10 µs on the device, and 20 µs of wall time or a tenth of one for each row."""
    shape = Shape(name=f"rows={rows}", sizes={"rows": rows}, weight=0)
    eager = {"eager_device_us": 10, "eager_wall_us": max(20, rows / 10)}
    return SizeTiming(shape=shape, device_us=device_us, wall_us=wall_us, replayed_wall_us=replayed_us, **eager)


# At one row the host loses, at 30 the device does, and at 1,000 the kernel wins both.
TIMINGS = (at(1, 2, 40), at(30, 15, 15), at(1000, 5, 15))


def package_of(folder, evaluator, task, timings=TIMINGS, **options):
    verdict = won(task, size_timings=timings)
    package = on_stand_in_gpu(export_of(folder, evaluator, task, like_the_reference(), verdict, **options))
    package.set_strict(False)
    return package


def ran(package, rows, **options):
    with warnings.catch_warnings(action="error"):
        (decision,) = package.explain(package.made.Model(), torch.randn(rows, 16, **options)).decisions
    return decision


@BOTH
def test_an_eager_call_goes_by_the_wall_time_at_the_nearest_size(tmp_path, without_gpu, task):
    package = package_of(tmp_path, without_gpu, task)
    assert [ran(package, rows).ran for rows in (1, 3, 20, 100, 700)] == ["PyTorch"] * 2 + ["kernel"] * 3
    reason = "PyTorch was measured to be faster at rows=1, with 20.0 against 40.0 µs of wall time"
    assert ran(package, 2).reason == reason
    package.set_strict()
    assert ran(package, 1).ran == "kernel"


@BOTH
def test_a_win_on_the_host_alone_does_not_hold_for_larger_sizes(tmp_path, without_gpu, task):
    package = package_of(tmp_path, without_gpu, task, (at(120, 15, 15), at(200, 15, 18), at(900, 5, 50)))
    found = [ran(package, rows) for rows in (120, 150, 200, 201, 899, 900, 999)]
    assert [own.ran for own in found] == ["kernel"] * 3 + ["PyTorch"] * 2 + ["kernel"] * 2
    assert found[3].reason.endswith("at rows=200, with 10.0 against 15.0 µs of device time")


def test_a_graph_goes_by_device_time_once_the_reference_has_run_outside_it(tmp_path, without_gpu):
    package = package_of(tmp_path, without_gpu, FLAT)
    assert [ran(package, rows).ran for rows in (1, *[30] * 12)] == ["PyTorch"] + ["kernel"] * 12
    package.gpu.capturing = True
    assert [ran(package, rows).ran for rows in (1, 30, 31, 1000)] == ["kernel", "PyTorch", "kernel", "kernel"]


def test_a_repeated_call_that_pytorch_ran_still_follows_strict_mode_and_capture(tmp_path, without_gpu):
    package = package_of(tmp_path, without_gpu, FLAT)
    model, x = package.made.Model(), torch.randn(1, 16)
    for is_strict, package.gpu.capturing, launches in [(False, False, 0), (True, False, 1), (False, True, 1)] * 2:
        package.set_strict(is_strict)
        package.gpu.launched.clear()
        assert torch.equal(model(x), x.relu() + 1e-5) and len(package.gpu.launched) == launches


def test_a_call_that_autograd_records_pays_for_that_too(tmp_path, without_gpu):
    package = package_of(tmp_path, without_gpu, FLAT)
    assert [ran(package, rows, requires_grad=True).ran for rows in (30, 1000)] == ["PyTorch", "kernel"]


def test_times_from_another_architecture_decide_nothing(tmp_path, without_gpu):
    package = package_of(tmp_path, without_gpu, FLAT)
    package.gpu.capability, package.made.Model._kiln.table.architectures.is_suspended = (8, 0), True
    assert ran(package, 1).ran == "kernel"


def test_a_kernel_that_was_exported_though_slower_always_runs(tmp_path, without_gpu):
    verdict = won(FLAT, 50, size_timings=TIMINGS)
    package = on_stand_in_gpu(export_of(tmp_path, without_gpu, FLAT, like_the_reference(), verdict, allow_slower=True))
    package.set_strict(False)
    assert [ran(package, rows).ran for rows in (1, 100)] == ["kernel"] * 2


def test_a_specialist_runs_at_the_sizes_where_it_was_faster(tmp_path, without_gpu):
    shapes = (*FLAT.shapes, Shape(name="few", sizes={"rows": 2}, weight=0.1))
    task = FLAT.model_copy(update={"shapes": shapes, "float_ranges": {}})
    winner = won(task, 1, 2, size_timings=(at(8, 4, 9), at(1000, 5, 9)))
    specialist = won(task, 4, 1, size_timings=(at(8, 1, 9), at(1000, 9, 9)))
    with write_run(tmp_path / "run") as store:
        store.set_environment(winner.environment)
        store.put_task(task, without_gpu.inspect(task))
        for verdict, text in ((winner, "x.relu()"), (specialist, "x.clamp(min=0)")):
            own = stand_in_kernel(f"return {text} + 1e-5")
            store.add_verdict(store.add_attempt(task.name, "seed", idea=text, kernel=own), as_winner(verdict))
    package = on_stand_in_gpu(kernelkiln.export(tmp_path / "run", tmp_path / f"out_{secrets.token_hex(4)}"))
    assert ["attempt_2" in ran(package, rows).reason for rows in (1, 2, 9, 100, 999)] == [True] * 3 + [False] * 2


@BOTH
def test_another_epsilon_runs_the_kernel_only_within_its_range(tmp_path, without_gpu, task):
    package, x = package_of(tmp_path, without_gpu, task, ()), torch.randn(7, 16)
    package.set_strict()
    for eps in (1e-12, 1e-5, 3e-4):
        torch.testing.assert_close(package.made.Model(eps)(x), package.made.reference.Model(eps)(x), rtol=0, atol=0)
    torch.testing.assert_close(package.made.made(x, init=(3e-4,)), package.made.reference.Model(3e-4)(x))
    falls_back(package, lambda: package.made.Model(0.5)(x), "constructor arguments")
    falls_back(package, lambda: package.made.Model(0)(x), "constructor arguments")


@BOTH
def test_one_compiled_graph_serves_the_named_shape_and_the_whole_range(tmp_path, without_gpu, task):
    package = package_of(tmp_path, without_gpu, task, ())
    package.set_strict()
    torch.compiler.reset()
    model = torch.compile(package.made.Model(), backend="aot_eager", fullgraph=True, dynamic=True)
    model(torch.randn(100, 16))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (7, 999, 100, 2):
            model(torch.randn(rows, 16))
    assert len(package.gpu.launched) == 5


def test_compiled_code_runs_pytorch_only_where_that_wins_on_the_device_too(tmp_path, without_gpu):
    package = package_of(tmp_path, without_gpu, FLAT, (at(1, 2, 40), at(30, 15, 40)))
    model = compiled(package.made.Model(), dynamic=True)
    assert [package.explain(model, torch.randn(rows, 16)).decisions[0].ran for rows in (2, 30)] == ["kernel", "PyTorch"]


def test_the_readme_and_the_views_give_the_speedup_at_each_size(tmp_path, without_gpu):
    verdict = won(FLAT, size_timings=(at(1, 2, 40), at(1000, 5, 80, 25)))
    readme = (export_of(tmp_path, without_gpu, FLAT, like_the_reference(), verdict).folder / "README.md").read_text()
    assert "| rows=1000 | 5.00 | 10.00 | 2.00x | 25.00 | 100.00 | 4.00x |" in readme
    assert "An eager call runs PyTorch, which is faster, at and near these sizes: rows=1." in readme
    assert "`eps` may be any float from 1e-12 to 0.001." in readme
    assert "rows=1000 5.00 10.00 2.00x 25.00 100.00 4.00x" in " ".join(verdict_text(verdict).split())
    assert "By size" not in verdict_text(passed(1))
