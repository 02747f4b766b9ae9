"""What the whole model's judge keeps and drops."""

import shutil

import pytest
import torch
from samples import needs_sandbox
from small_models import OwnCodeOnCpu, OwnCodeWithEstimates, OwnCodeWithRoom, exported_package, like_the_reference_but

from kernelkiln import InputError, open_run
from kernelkiln.evaluator.faults import Fault
from kernelkiln.runs.views.workload_report import workload_text
from kernelkiln.runtime.cache import cache_folder
from kernelkiln.workloads.session import WorkloadFile


def only_swap(run):
    (swap,) = run.model_verdict.swaps
    return swap


@pytest.mark.parametrize(
    ("name", "fault", "where"),
    [
        ("gated_mlp", "result = result * 1.0001", "output in call 1 of model(6x32) has a relative error"),
        ("qwen3_static_cache", "args[4][0, 0, 0, 0] += 0.001", ".keys in call 1 of model(1x1)"),
        ("residual_training", "self.get_buffer(min(dict(self.named_buffers()))).mul_(1.001)", "the buffer "),
    ],
)
def test_a_planted_error_is_caught_in_an_output_a_cache_or_a_buffer(optimize, small, name, fault, where):
    swap = only_swap(optimize(small(name).path, kernel=like_the_reference_but(fault), modes=()))
    assert not swap.kept and swap.times is None and "less accurate" in swap.reason
    assert where in swap.reason


def test_a_slower_model_is_timed_dropped_and_left_alone_by_apply(optimize, small, tmp_path):
    slow = like_the_reference_but("__import__('time').sleep(0.02)")
    run = optimize(small("gated_mlp").path, kernel=slow, clock=None, modes=())
    swap = only_swap(run)
    assert (swap.kept, swap.reason, len(swap.times.after_us)) == (False, "the whole model was no faster with it", 21)
    assert min(swap.times.after_us) > 4 * 20_000 and run.model_verdict.times is None
    assert "Nothing made the model faster" in workload_text(run.workload, run.model_verdict)
    package, model = exported_package(run, tmp_path), small("gated_mlp").get_model()
    package.set_strict(False)
    with pytest.warns(package.FallbackWarning, match="No kernel made the whole model faster"):
        package.apply(model)(torch.randn(6, 32))
    assert package.gpu.launched == []


@pytest.mark.parametrize("own_code", [OwnCodeWithEstimates, OwnCodeWithRoom], ids=["in_turn", "together"])
def test_the_whole_models_time_decides_between_regions_that_overlap(optimize, small, own_code):
    def clock(variant):
        gains = {"block": 100, "attention": 150, "mlp": -300}
        return 1000 - sum(gains[name] for name in variant.counts.total) + 500 * (variant.mode != "tuned")

    options = {"regions": 3, "modes": ("compile", "tuned"), "workers": {"own_code": own_code}}
    run = optimize(small("vision_transformer").path, clock=clock, **options)
    verdict, swaps = run.model_verdict, {swap.region: swap for swap in run.model_verdict.swaps}
    assert (verdict.baseline, verdict.baselines_us) == ("tuned", {"eager": 1500, "compile": 1500, "tuned": 1000})
    assert [swap.region for swap in verdict.kept] == ["attention"] and verdict.times.speedup == 1000 / 850
    assert swaps["block"].reason == "it is overlapped by attention, which is faster"
    assert "no faster" in swaps["mlp"].reason


def test_a_kernel_that_crashes_the_model_is_dropped(optimize, small):
    crash = like_the_reference_but(
        "if not result.is_meta and type(result) is __import__('torch').Tensor: __import__('os').abort()"
    )
    swap = only_swap(optimize(small("gated_mlp").path, kernel=crash, modes=()))
    assert not swap.kept and "the model failed with it. Its process was killed by SIGABRT" in swap.reason


@needs_sandbox
def test_a_kernel_in_the_model_can_neither_read_nor_write_the_users_files(optimize, small, tmp_path):
    (dummy := tmp_path / "dummy.txt").write_text("dummy")
    tries = like_the_reference_but(
        "for mode in 'ra':",
        "    with __import__('contextlib').suppress(PermissionError):",
        f"        open({str(dummy)!r}, mode).close()",
        "        result = result * 2",
    )
    assert only_swap(optimize(small("gated_mlp").path, kernel=tries, modes=())).kept


@needs_sandbox
def test_a_kernel_in_the_model_starts_from_the_baselines_compile_cache_and_cannot_write_it(optimize, small):
    workload = WorkloadFile.read(small("gated_mlp").path)
    (cache := cache_folder() / "model_compile" / workload.digest).mkdir(parents=True, exist_ok=True)
    (cache / "dummy").write_text("dummy")
    tries = like_the_reference_but(
        "os = __import__('os')",
        "with __import__('contextlib').suppress(PermissionError):",
        f"    open({str(cache / 'dummy')!r}, 'w').close()",
        "assert open(os.environ['TORCHINDUCTOR_CACHE_DIR'] + '/dummy').read() == 'dummy'",
    )
    assert only_swap(optimize(workload.path, kernel=tries, modes=())).kept
    assert (cache / "dummy").read_text() == "dummy"


@needs_sandbox
def test_a_model_compiles_confined_though_the_file_that_defines_it_stays_closed(optimize, small, tmp_path):
    file = shutil.copy(small("gated_mlp").path, tmp_path / "private.py")
    tries = like_the_reference_but(
        "with __import__('contextlib').suppress(PermissionError):",
        f"    open({str(file)!r}).close()",
        "    result = result * 2",
    )
    run = optimize(file, kernel=tries)
    assert only_swap(run).kept and run.model_verdict.baseline == "compile"


def test_no_verdict_rests_on_eager_alone(optimize, small, tmp_path):
    def clock(variant):
        if variant.mode == "compile":
            raise Fault("crashed", "Its process died.")
        return 1000

    with pytest.raises(InputError, match=r"Its torch\.compile baseline failed\. Its process died"):
        optimize(small("gated_mlp").path, clock=clock)
    assert (run := open_run(tmp_path / "run")).winners and run.model_verdict is None


@needs_sandbox
def test_a_run_that_reads_a_file_is_refused_before_any_request(optimize, small, tmp_path, endpoint):
    (data := tmp_path / "rows.txt").write_text("6")

    def run(model):
        model(torch.randn(int(data.read_text()), 32))

    with pytest.raises(InputError, match=r"(?s)rows\.txt.*test_model_judge\.py, line.*KERNELKILN_READABLE"):
        optimize(small("gated_mlp").get_model().requires_grad_(False), run, workers={"own_code": OwnCodeOnCpu})
    assert not endpoint.requests and not (tmp_path / "run").exists()
