"""An export gives a stored kernel the checks that it lacks, where the machine can."""

import contextlib
from unittest import mock

import pytest
import torch
from exported import export_of, falls_back, won
from samples import LEAKY, run_with_seeds, stand_in_kernel

import kernelkiln
from kernelkiln import InputError, Verdict
from kernelkiln.evaluator.faults import CannotBuild
from kernelkiln.records import Sanitized, Shape

INCOMPLETE = Sanitized(state="incomplete", detail="")
DROPS_NAN = stand_in_kernel("return torch.where(x > 0, x, 0.1 * x).nan_to_num(0, torch.inf, -torch.inf)")


def of_older_judge(verdict):
    return verdict.model_copy(update={"environment": verdict.environment.model_copy(update={"judge": 2})})


def readme(written):
    return (written.folder / "README.md").read_text()


@pytest.fixture
def with_gpu(monkeypatch, on_stand_in):
    """Its sanitizer refuses a launcher that says "racy"."""

    def sanitize(task, facts, kernel, verdict, timeout):
        if "racy" in kernel.files["model.py"]:
            return Verdict(status="rejected", reason="A race.")
        return verdict.model_copy(update={"sanitizer": Sanitized(state="passed", detail="Sanitized here.")})

    monkeypatch.setattr("kernelkiln.exporter.package.Evaluator", lambda: contextlib.nullcontext(on_stand_in))
    monkeypatch.setattr(type(on_stand_in), "has_sanitizer", True)
    monkeypatch.setattr(on_stand_in, "sanitize", sanitize)
    return on_stand_in


def test_an_older_judges_winner_is_checked_again(with_gpu, tmp_path):
    with pytest.raises(InputError, match=r"attempt 1, is now refused.*on x with NaN"):
        export_of(tmp_path, with_gpu, LEAKY, DROPS_NAN, of_older_judge(won(LEAKY)), test=False)
    written = export_of(tmp_path, with_gpu, LEAKY, stand_in_kernel(), of_older_judge(won(LEAKY)), test=False)
    assert "have since passed version" in readme(written) and "older judge" not in readme(written)


def test_a_gpu_without_the_means_to_check_is_as_none(with_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(with_gpu, "recheck", mock.Mock(side_effect=CannotBuild("There is no nvcc.")))
    said, older = [], of_older_judge(won(LEAKY))
    written = export_of(tmp_path, with_gpu, LEAKY, stand_in_kernel(), older, test=False, progress=said.append)
    assert "older judge" in readme(written) and "could not be checked here. There is no nvcc." in " ".join(said)
    with pytest.raises(InputError, match="has not passed compute-sanitizer"):
        export_of(tmp_path, with_gpu, LEAKY, stand_in_kernel(), older.model_copy(update={"sanitizer": INCOMPLETE}))


def test_without_a_gpu_an_older_judge_is_named(write):
    written = write(LEAKY, stand_in_kernel(), of_older_judge(won(LEAKY)))
    assert "version 2 of the judge" in " ".join(written.notes) and "older judge" in readme(written)


def test_what_was_not_sanitized_is_sanitized_now(with_gpu, tmp_path):
    verdict = won(LEAKY).model_copy(update={"sanitizer": INCOMPLETE})
    assert "Sanitized here." in readme(export_of(tmp_path, with_gpu, LEAKY, stand_in_kernel(), verdict, test=False))
    with pytest.raises(InputError, match="A race"):
        export_of(tmp_path, with_gpu, LEAKY, stand_in_kernel("return x  # racy"), verdict, allow_unsanitized=True)


def test_the_winner_runs_in_place_of_a_specialist_that_is_not_sanitized(without_gpu, tmp_path):
    task = LEAKY.model_copy(update={"shapes": (Shape(name="main"), Shape(name="narrow", sizes={"cols": 5}))})
    specialist = won(task, 25, 1).model_copy(update={"sanitizer": INCOMPLETE})
    run = run_with_seeds(tmp_path / "run", without_gpu, task, won(task, 2.5, 2.5), specialist)
    written = kernelkiln.export(run, tmp_path / "out")
    assert "in place of attempt 2" in " ".join(written.notes) and not list(written.folder.rglob("attempt_2"))
    assert "| narrow | 2.50 |" in readme(written)


def test_a_narrowed_domain_is_stated(write):
    task = LEAKY.model_copy(update={"domains": {"x": "finite"}})
    assert "that `x` is never NaN or infinite" in readme(write(task, stand_in_kernel()))


def test_a_kernel_that_could_not_be_captured_stays_out_of_graphs(package_of):
    package = package_of(LEAKY, stand_in_kernel(), won(LEAKY, not_capturable="It waits."))
    package.leaky.leaky(torch.ones(3, 5))
    package.gpu.capturing = True
    assert (
        falls_back(package, lambda: package.leaky.leaky(torch.ones(3, 5)), "cannot be captured").tolist()
        == [[1] * 5] * 3
    )
    assert package.gpu.launched == ["idle"]
