"""A run file may come from anyone. Its text stays text in an export, and the exporter runs none of it."""

import ast
import json
import os
import tomllib

import pytest
from cpu_hardware import CpuHardware
from exported import won
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from samples import ENVIRONMENT, LEAKY, LEAKY_CUDA, kernel, leaky_task, needs_sandbox

import kernelkiln
from kernelkiln.evaluator import Evaluator
from kernelkiln.evaluator.confinement import landlock
from kernelkiln.exporter import rewriting
from kernelkiln.records import JUDGE_VERSION, Kernel, Shape
from kernelkiln.runs.storage.store import write_run

TRICKS = (
    "coding: rot13 \"\"\"'''\\\nINJECTED()\rINJECTED()\x0c\u2028\x1b[2J <script>`\r# x\n| [a](b) ![a](b) __a__ *a* "
    "{{ 6 * 7070 }} ../../up */"
)
ALL_FORMATS = ["kernelbench", "gpucodeforces", "kernels"]


@pytest.fixture
def run_of(tmp_path, without_gpu):
    def run_of(task, candidate, verdict=None, facts=None):
        verdict = verdict or won(task)
        with write_run(tmp_path / "run") as store:
            store.set_environment(verdict.environment)
            store.put_task(task, facts or without_gpu.inspect(task))
            store.add_verdict(store.add_attempt(task.name, "model", idea=TRICKS, kernel=candidate), verdict)
        return tmp_path / "run"

    return run_of


def test_every_field_stays_text_in_every_file(run_of, tmp_path, without_gpu):
    task = LEAKY.model_copy(update={"name": TRICKS, "description": TRICKS, "shapes": (Shape(name=TRICKS),)})
    gpu = ENVIRONMENT.gpu.model_copy(update={"name": TRICKS})
    environment = ENVIRONMENT.model_copy(update={"gpu": gpu, "torch": TRICKS, "nvrtc": TRICKS, "judge": JUDGE_VERSION})
    result = won(task).results[0].model_copy(update={"baselines_us": {TRICKS: 10}})
    texts = {"notes": (TRICKS,), "advice": (TRICKS,), "not_capturable": TRICKS, "renamed": ((TRICKS, TRICKS),)}
    verdict = won(task, environment=environment, results=(result,), precision=TRICKS, **texts)
    facts = without_gpu.inspect(task)
    shape = facts.shapes[TRICKS]
    inputs = (shape.inputs[0].model_copy(update={"name": TRICKS}),)
    shape = shape.model_copy(update={"inputs": inputs, "constructor_arguments": repr([TRICKS])})
    cuda = f"{LEAKY_CUDA}/*\nfrom __future__ import annotations; INJECTED()\n{TRICKS}\n"
    run = run_of(task, kernel(cuda=cuda), verdict, facts.model_copy(update={"shapes": {TRICKS: shape}}))

    out = kernelkiln.export(run, tmp_path / "a/b/out", formats=ALL_FORMATS).folder
    kernelkiln.export(run, tmp_path / "a/b/all", formats="kernelbench", all_samples=True)
    files = [file for file in tmp_path.rglob("*") if file.is_file() and run not in file.parents]
    assert {file.relative_to(tmp_path).parts[:3] for file in files} == {("a", "b", "out"), ("a", "b", "all")}
    for file in (file for file in files if "_kiln" not in file.parts):
        assert b"42420" not in file.read_bytes() or file.suffix in (".cubin", ".json", ".toml", "")
        if file.suffix == ".py":
            compile(tree := ast.parse(file.read_bytes()), file.name, "exec")
            assert "INJECTED" not in [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]
        elif file.suffix in (".toml", ".json"):
            assert (tomllib if file.suffix == ".toml" else json).loads(file.read_text())
    (one_file,) = out.glob("formats/kernelbench/*.py")
    assert cuda in [node.value for node in ast.walk(ast.parse(one_file.read_bytes())) if isinstance(node, ast.Constant)]
    page = MarkdownIt().enable("table").render((out / "README.md").read_bytes().decode())
    assert page.count("<h1>") == 1 and page.count("<table>") == 2
    assert not any(markup in page for markup in ("<script", "<a ", "<img", "<em>", "<strong>", "\x1b"))


def test_the_exporters_own_process_runs_none_of_the_runs_code(run_of, tmp_path, monkeypatch):
    monkeypatch.setenv("RAN_HERE", "no")
    mark = f"__import__('os').getpid() == {os.getpid()} and __import__('os').environ.update(RAN_HERE='yes')"
    candidate = kernel()
    candidate = Kernel(files=candidate.files | {"model.py": f"{mark}\n{candidate.files['model.py']}"})
    run = run_of(leaky_task("rows = 64", f"rows = ({mark}) or 64"), candidate)
    kernelkiln.export(run, tmp_path / "out", formats=ALL_FORMATS)
    kernelkiln.export(run, tmp_path / "all", formats="kernelbench", all_samples=True)
    assert os.environ["RAN_HERE"] == "no"
    eval(mark)
    assert os.environ["RAN_HERE"] == "yes"


@needs_sandbox
@pytest.mark.parametrize("landlock_abi", [landlock.abi_version(), 0])
def test_exporting_gives_its_code_no_access_to_the_machine(run_of, tmp_path, monkeypatch, without_gpu, landlock_abi):
    """Where the workers that build it cannot be confined, none starts."""
    mark, candidate = f"open({str(tmp_path / 'ran')!r}, 'w')", kernel()
    candidate = Kernel(files=candidate.files | {"model.py": f"{mark}\n{candidate.files['model.py']}"})
    run = run_of(leaky_task("rows = 64", f"rows = {mark} and 64"), candidate, facts=without_gpu.inspect(LEAKY))
    if not landlock_abi:
        monkeypatch.setattr(landlock, "abi_version", lambda: 0)
        monkeypatch.setattr("kernelkiln.exporter.package.Evaluator", lambda: Evaluator(hardware=CpuHardware))
    notes = " ".join(kernelkiln.export(run, tmp_path / "out").notes)
    assert not (tmp_path / "ran").exists() and ("PermissionError" if landlock_abi else "KERNELKILN_UNCONFINED") in notes


@pytest.mark.parametrize("field", ["constructor_arguments", "literal"])
def test_an_expression_in_place_of_a_literal_is_refused_and_not_run(run_of, tmp_path, without_gpu, field):
    expression, facts = f"[open({str(tmp_path / 'ran')!r}, 'w')]", without_gpu.inspect(LEAKY)
    main = facts.shapes["main"]
    inputs = (*main.inputs, main.inputs[0].model_copy(update={"tensor": None, "literal": expression}))
    main = main.model_copy(update={"inputs": inputs} if field == "literal" else {field: expression})
    run = run_of(LEAKY, kernel(), facts=facts.model_copy(update={"shapes": facts.shapes | {"main": main}}))
    with pytest.raises(kernelkiln.InputError, match="literal"):
        kernelkiln.export(run, tmp_path / "out")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("files", [{"__init__.py": "INJECTED()"}, {"../verified.py": ""}, {"model.py": "def ("}])
def test_a_kernel_that_no_judge_saw_is_refused(run_of, tmp_path, files):
    with pytest.raises(kernelkiln.InputError, match="damaged"):
        kernelkiln.export(run_of(LEAKY, Kernel(files=kernel().files | files)), tmp_path / "out")


@pytest.mark.parametrize("top", ["# coding: gbk", "#!python\n# -*- coding: utf-7 -*-", "\n# my coding=style", "x = 1"])
def test_a_task_reads_as_it_was_judged_whatever_encoding_it_declares(top):
    source = f"{top}\ntext = '任务 coding: +AAo-'\n"
    assert ast.dump(ast.parse(rewriting.python_file(source).encode())) == ast.dump(ast.parse(source))


@given(st.text() | st.text("\"\\\r\n\0'a"))
@settings(derandomize=True)
def test_any_text_comes_back_from_its_string(text):
    assert ast.literal_eval(rewriting.python_string(text)) == text.rstrip() + "\n"
