"""`profile` and `optimize` as users call them."""

import json
import shutil

import pytest
import torch
from exported import like_the_reference
from fake_endpoint import completion
from samples import reply_with
from small_models import WORKLOADS, ModelHardware, OwnCodeOnCpu, TimedOwnCodeWithRoom

import kernelkiln
from kernelkiln import InputError
from kernelkiln.tasks.task_reader import read_task
from kernelkiln.workloads import api
from kernelkiln.workloads.regions.timing import CALLS_PER_SAMPLE
from kernelkiln.workloads.session import WorkerKinds

pytestmark = pytest.mark.slow
GATED = WORKLOADS / "gated_mlp.py"
LINEAR = "import torch\n\ndef get_model():\n    return torch.nn.Linear(4, 4)\n\n"


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")


def test_profile_estimates_names_a_graph_break_and_writes_tasks(command, tmp_path):
    done = command("profile", GATED, "--out", "regions", "--json")
    found = json.loads(done.out)
    top = found["regions"][0]
    assert (done.status, found["estimated"], top["name"], top["calls"]) == (0, True, "gated_block", 4)
    assert found["notes"][0].startswith("The graph breaks at gated_mlp.py line ")
    task = read_task(tmp_path / "regions/gated_block")
    assert "F.silu(gate) * up" in task.source and task.main_shape.sizes == {"x_dim0": 6}
    assert command("tasks", "regions/gated_block", "--check").status == 0
    again = command("profile", GATED, "--out", "regions")
    assert again.status == 2 and "regions exists, and is left as it is" in again.err


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def get_model(:", "line 1"),
        (LINEAR, "It needs a function that can be called as run(model)."),
        ("import no_such_module", "could not be imported: ModuleNotFoundError"),
        ("def get_model(): return 3\ndef run(model): pass", "must return an nn.Module, and it returned a int"),
        (LINEAR + "def run(model):\n    pass", "never called the model"),
        (LINEAR + "def run(model):\n    model(torch.ones(5))", "at w.py, line 7: model(torch.ones(5))"),
        (LINEAR + "def run(model):\n    raise SystemExit(1)", "run(model) failed: SystemExit"),
    ],
)
def test_a_broken_workload_gets_a_clear_error(command, tmp_path, source, message):
    (tmp_path / "w.py").write_text(source)
    done = command("profile", "w.py")
    assert done.status == 2 and message in done.err and "Traceback" not in done.err


@pytest.mark.parametrize("own_code", [OwnCodeOnCpu, TimedOwnCodeWithRoom], ids=["in_turn", "together"])
def test_a_live_model_is_measured_in_a_copy(small, monkeypatch, own_code):
    monkeypatch.setattr(api, "WORKERS", WorkerKinds(ModelHardware, own_code))
    model = small("residual_training").get_model()
    before, optimizer = {k: v.clone() for k, v in model.state_dict().items()}, torch.optim.SGD(model.parameters(), 1)

    def step(model):
        model(torch.randn(4, 3, 10, 10)).sum().backward()
        optimizer.step()

    found = kernelkiln.profile(model, step)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    (phase,) = found.phases
    assert (found.gpu, phase.name, phase.calls) == ("stand-in", "model(4x3x10x10), with gradients", 1)
    assert found.times.compiled_us > 0 and phase.wall_us > 0
    # The stand-in's timer gives each of three convolutions, three spans and a linear layer at least 1 ms a sample.
    assert phase.regions_us >= 7000 / CALLS_PER_SAMPLE and not found.notes and found.region("block").calls == 2


def test_a_step_that_fills_its_cache_can_be_timed_again_and_again(monkeypatch):
    class Step(torch.nn.Module):
        def forward(self, x, cache, length):
            cache.index_copy_(0, length.add_(1) - 1, x)
            return cache.sum(0)

    monkeypatch.setattr(api, "WORKERS", WorkerKinds(ModelHardware, OwnCodeOnCpu))
    found = kernelkiln.profile(Step(), lambda step: step(torch.ones(1, 3), torch.zeros(2, 3), torch.tensor([1])))
    assert found.regions_us >= 1000 / CALLS_PER_SAMPLE and not found.notes


def test_no_weight_or_input_reaches_a_request_the_run_or_an_export(optimize, small, endpoint, tmp_path):
    model, x = small("gated_mlp").get_model().requires_grad_(False), torch.randn(6, 32)
    run = optimize(model, lambda model: model(x), modes=())
    folder = kernelkiln.export(run, tmp_path / "fast", test=False).folder
    files = [path for path in (*folder.rglob("*"), *run.folder.iterdir()) if path.is_file()]
    written = b"".join([json.dumps(endpoint.requests).encode(), *(own.read_bytes() for own in files)])
    for secret in (x, model.first[0].up.weight, model.first[0].up.bias):
        values = secret.flatten()[:8]
        assert values.numpy().tobytes() not in written
        assert not any(f"{abs(value):.9f}"[:7].encode() in written for value in values.tolist()[:3])


def test_optimize_shares_out_batch_requests_and_resumes_without_the_model(command, tmp_path):
    file = shutil.copy(WORKLOADS / "bert_padded.py", tmp_path / "w.py")
    done = command("optimize", file, "--out", "r", "--batch", "--regions", 4, "--attempts", 2, "--width", 9)
    assert done.status == 0 and "kernelkiln optimize WORKLOAD.py --out r --replies RESULTS.jsonl" in done.out
    run = kernelkiln.open_run(tmp_path / "r")
    asked = {name: len(task.attempts) for name, task in run.tasks.items()}
    assert asked == {"bert_layer": 4, "bert_attention": 2, "bert_self_attention": 2, "bert_intermediate": 1}
    first = json.loads((tmp_path / "r/requests.jsonl").read_text().splitlines()[0])
    response = {"status_code": 200, "body": completion(reply_with(like_the_reference()))}
    (tmp_path / "results.jsonl").write_text(json.dumps({"custom_id": first["custom_id"], "response": response}))
    file.write_text(file.read_text() + "# a comment changes nothing\n")
    resumed = command("optimize", file, "--out", "r", "--replies", "results.jsonl", "--until", "replied")
    assert resumed.status == 0 and "Profiling" not in resumed.err
    assert sum(attempt.reply is not None for attempt in kernelkiln.open_run(tmp_path / "r").attempts) == 1
    file.write_text(file.read_text().replace("hidden_size=32", "hidden_size=64"))
    assert "is not the workload that this run began with" in command("optimize", file, "--out", "r").err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "Say where replies come from"),
        ({"batch": True, "dtype": "float16"}, "optimize takes no dtype"),
        ({"batch": True, "regions": 0}, "--regions must be"),
        ({"replies": "results.jsonl"}, "There is no run at"),
    ],
)
def test_a_wrong_option_is_refused_before_the_model_is_built(tmp_path, settings, message):
    (file := tmp_path / "w.py").write_text("raise RuntimeError")
    with pytest.raises(InputError, match=message):
        kernelkiln.optimize(file, out=tmp_path / "r", **settings)
    assert not (tmp_path / "r").exists()


def test_a_standing_verdict_is_not_judged_again(optimize, small):
    first = optimize(GATED, modes=())
    assert optimize(GATED, modes=()).workload == first.workload and first.model_verdict.kept
    assert not any("whole model" in note or "Profiling" in note for note in optimize.notes)
