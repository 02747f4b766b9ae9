"""Takes whole models through optimize, export and apply, with each task's reference standing in for its kernel."""

import copy
import runpy

import pytest
import torch
from exported import run_without_kernelkiln
from small_models import (
    WORKLOADS,
    VariantWithInductor,
    exported_package,
    like_the_reference_but,
    seeded,
    without_inductor,
)

import kernelkiln

ARCHITECTURES = sorted(path.stem for path in WORKLOADS.glob("*.py"))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_makes_the_round_trip(optimize, small, tmp_path, name):
    workload = small(name)
    run = optimize(workload.path)
    (swap,) = run.model_verdict.swaps
    assert swap.kept, swap.reason
    region = run.workload.profile.region(swap.region)
    assert region.kind == "module" and swap.replacements >= region.calls

    package, other_checkpoint = exported_package(run, tmp_path), seeded(workload.get_model)
    original, names = copy.deepcopy(other_checkpoint), list(other_checkpoint.state_dict())
    with without_inductor():
        model = package.apply(other_checkpoint)
        found = seeded(workload.run, model)
    assert type(model) is type(original) and list(model.state_dict()) == names
    assert len(package.gpu.launched) == swap.replacements
    expected = seeded(workload.run, original)
    rough = {"rtol": 0.05, "atol": 0.02} if "gpt2" in name or expected.dtype == torch.bfloat16 else {}
    torch.testing.assert_close(found, expected, **rough)
    if name == "residual_training":
        torch.testing.assert_close(model.state_dict(), original.state_dict())

    assert package.remove(model) is model
    workload.run(model)
    assert len(package.gpu.launched) == swap.replacements


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_static_cache", "residual_training"])
def test_a_model_makes_the_round_trip_with_cuda_graphs(optimize, small, tmp_path, name):
    workload = small(name)
    run = optimize(workload.path)
    (swap,), profile = run.model_verdict.swaps, run.workload.profile
    assert swap.kept and run.model_verdict.baseline == "compile", (swap.reason, run.model_verdict.notes)
    assert not profile.notes and all(0 < phase.idle_us < phase.wall_us for phase in profile.phases)
    script = f"""
import copy, torch, fast, {name} as workload
torch.set_default_device("cuda")
fast.set_strict()
plain = workload.get_model()
model, results = fast.apply(copy.deepcopy(plain)), []
for own in (model, plain):
    torch.manual_seed(0)
    results.append([workload.run(own) for _ in range(4)])
torch.testing.assert_close(*results, rtol=0.01, atol=0.01)
print(torch._dynamo.utils.counters["inductor"]["cudagraph_skips"])
"""
    folder = kernelkiln.export(run, tmp_path / "fast", test=False).folder
    assert run_without_kernelkiln(script, folder, WORKLOADS) == "0\n"


def test_a_cache_and_its_counter_stay_right_under_inductor(optimize, small):
    run = optimize(small("qwen3_static_cache").path, workers={"variant": VariantWithInductor})
    (swap,) = run.model_verdict.swaps
    assert (swap.kept, swap.replacements, run.model_verdict.baseline) == (True, 15, "compile"), swap.reason


def test_training_under_autocast_runs_the_kernel_and_keeps_its_gradients(optimize, small):
    def train(model):
        with torch.autocast("cpu", torch.bfloat16):
            model(torch.randn(40, 32)).square().mean().backward()

    run = optimize(small("gated_mlp").get_model().train(), train)
    (swap,) = run.model_verdict.swaps
    task = run.task(swap.region).task  # the first block is another region, since its input needs no gradient
    assert (task.autocast, task.backward, swap.kept, swap.replacements) == ("bfloat16", True, True, 3), swap.reason


SMOLLM = """
import torch
import transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)


def get_model():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)


def run(model):
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=6, do_sample=False, cache_implementation="static")
    return tokenizer.decode(tokens[0])
"""


@pytest.mark.real_weights
def test_a_pretrained_decoder_generates_the_same_text(optimize, tmp_path):
    (file := tmp_path / "smollm.py").write_text(SMOLLM)
    run = optimize(file)
    (swap,) = run.model_verdict.swaps
    assert (swap.region, swap.kept, swap.replacements) == ("llama_decoder_layer", True, 30 * 5), swap.reason
    package, workload = exported_package(run, tmp_path), runpy.run_path(str(file))
    expected = workload["run"](model := workload["get_model"]())
    for weight in model.parameters():  # mapped from their file, they are less aligned than on a GPU
        weight.data = weight.data.clone()
    with without_inductor():
        assert workload["run"](package.apply(model)) == expected and "Paris" in expected
    assert len(package.gpu.launched) == 30 * 5


@pytest.mark.real_weights
def test_an_error_of_two_percent_in_a_pretrained_decoders_layer_is_caught(optimize, tmp_path):
    (file := tmp_path / "smollm.py").write_text(SMOLLM)
    (swap,) = optimize(file, kernel=like_the_reference_but("result = result * 1.02"), modes=()).model_verdict.swaps
    assert not swap.kept and "the model is less accurate with it" in swap.reason
