"""Takes whole models through optimize, export and apply, with each task's reference standing in for its kernel."""

import copy
import secrets

import pytest
import torch
from exported import on_stand_in_gpu
from small_models import WORKLOADS, without_inductor

import kernelkiln

ARCHITECTURES = sorted(path.stem for path in WORKLOADS.glob("*.py"))


def exported(run, tmp_path):
    package = on_stand_in_gpu(kernelkiln.export(run, tmp_path / f"fast_{secrets.token_hex(3)}", test=False))
    torch.compiler.reset()
    return package


def seeded(function, *arguments):
    torch.manual_seed(5)
    return function(*arguments)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_makes_the_round_trip(optimize, small, tmp_path, name):
    workload = small(name)
    run = optimize(workload.path)
    (swap,) = run.model_verdict.swaps
    assert swap.kept, swap.reason
    region = run.workload.profile.region(swap.region)
    assert region.kind == "module" and swap.replacements >= region.calls

    package, other_checkpoint = exported(run, tmp_path), seeded(workload.get_model)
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
