"""Checks the manual against the repository: its links, paths, command lines, code blocks and examples."""

import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main
from exported import run_without_kernelkiln
from markdown_it import MarkdownIt
from samples import CHECKOUT

from kernelkiln import open_run
from kernelkiln.cli import app
from kernelkiln.pipeline.run_toml import choose_settings
from kernelkiln.tasks.finder import BUILTIN
from kernelkiln.tasks.task_reader import read_task

PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{page.name}" for page in CHECKOUT.glob("docs/*.md"))]
WALKTHROUGH = "docs/walkthrough.md"
each_page = pytest.mark.parametrize("page", PAGES)


@functools.cache
def tokens(page):
    return MarkdownIt().enable("table").parse((CHECKOUT / page).read_text())


def blocks(page, language):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info == language]


def inline(page):
    return [child for token in tokens(page) for child in token.children or ()]


def anchors(page):
    """The fragment that GitHub gives each heading."""
    found = tokens(page)
    titles = [found[place + 1].content for place, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def shell_lines(page):
    """The words of each line in the page's shell blocks."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def code_spans(page):
    return [child.content for child in inline(page) if child.type == "code_inline"]


@each_page
def test_links_lead_to_files_and_headings_that_exist(page):
    broken = []
    for link in (child.attrs.get("href") or child.attrs.get("src") for child in inline(page)):
        if not link or "://" in link:
            continue
        name, _, anchor = link.partition("#")
        target = os.path.normpath(Path(page).parent / name) if name else page
        if not (CHECKOUT / target).exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {child.attrs.get("href") for child in inline("README.md")}


@each_page
def test_paths_in_the_repository_exist(page):
    """A path may start at the checkout or at the package. A run that the manual's commands write is the reader's."""
    roots = (CHECKOUT, CHECKOUT / "kernelkiln")
    written = {line[line.index("--out") + 1] for own in PAGES for line in shell_lines(own) if "--out" in line}
    words = [word for line in (*shell_lines(page), *map(str.split, code_spans(page))) for word in line]
    paths = {word for word in words if re.fullmatch(r"\.?\w+/[\w./*-]*", word) and not word.startswith(".venv")}
    ours = [path for path in paths - written if any((root / path.split("/")[0]).is_dir() for root in roots)]
    assert not [path for path in ours if not any(any(root.glob(path)) for root in roots)]


@each_page
def test_command_lines_parse(page):
    commands = typer.main.get_command(app).commands
    lines = shell_lines(page) + [shlex.split(span) for span in code_spans(page) if re.match(r"kernelkiln \w+ ", span)]
    for words in (words for words in lines if "kernelkiln" in words):
        name, *arguments = words[words.index("kernelkiln") + 1 :]
        commands[name].make_context(name, arguments)


@each_page
def test_python_blocks_compile(page):
    for block in blocks(page, "python"):
        compile(block, page, "exec")


OF_TASKS = ("docs/tasks.md", "docs/sizes.md")


def test_the_block_of_ranges_is_a_tasks_settings(tmp_path):
    folder = shutil.copytree(BUILTIN / "layernorm", tmp_path / "norm")
    (folder / "task.toml").write_text(*blocks("docs/sizes.md", "toml"))
    task = read_task(folder)
    assert task.ranges["cols"].compile_time and task.float_ranges["eps"].max == 1e-3


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "toml") and page not in OF_TASKS])
def test_toml_blocks_are_valid_run_settings(page, tmp_path):
    (tmp_path / "my_templates").mkdir()
    (tmp_path / "my_templates/guide.md.j2").write_text("Use wide loads.")
    for block in blocks(page, "toml"):
        (tmp_path / "run.toml").write_text(block)
        choose_settings(tmp_path / "run.toml", {}, None)


def write_folder(folder, files):
    Path(folder).mkdir()
    for name, text in files.items():
        Path(folder, name).write_text(text)


def test_the_example_task_passes_the_task_check(command):
    (settings,) = blocks("docs/tasks.md", "toml")
    source = next(block for block in blocks("docs/tasks.md", "python") if "def get_inputs" in block)
    write_folder("example", {"task.py": source, "task.toml": settings})
    listed = command("tasks", "example")
    assert listed.status == 0 and "16384" in listed.out, listed.out + listed.err
    Path("example/task.toml").unlink()  # its large shape is too large to run without a GPU
    checked = command("tasks", "example", "--check")
    assert checked.status == 0, checked.out + checked.err


DOUBLING_TASK = """\
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return 2 * x

def get_inputs():
    return [torch.randn(300)]

def get_init_inputs():
    return []
"""


def test_the_example_kernel_computes_what_its_page_says(command):
    device_code, launcher = (blocks("docs/kernels.md", language)[0] for language in ("cuda", "python"))
    write_folder("example", {"kernel.cu": device_code, "model.py": launcher})
    Path("double.py").write_text(DOUBLING_TASK)
    judged = command("eval", "double.py", "example", "--json")
    verdict = json.loads(judged.out)
    assert (verdict["status"], verdict["emulated"], verdict["advice"]) == ("needs_gpu", True, []), verdict


@pytest.fixture
def steps(command, endpoint):
    """Saves the walk-through's kernel, and gives its commands. The model is a local mock that repeats that kernel."""
    (device_code,), (launcher, _) = blocks(WALKTHROUGH, "cuda"), blocks(WALKTHROUGH, "python")
    for text in (device_code, launcher):
        file = Path(text.split()[1])  # the first line is a comment with the file's path
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)
    endpoint.improvise = lambda _: f"```cuda\n{device_code}```\n```python\n{launcher}```\n"
    lines = [words[1:] for words in shell_lines(WALKTHROUGH) if words[0] == "kernelkiln"]
    return [[endpoint.url if word == "URL" else word for word in words] for words in lines]


def assert_refused_without_the_gain(command):
    file = Path("my_kernel/kernel.cu")
    file.write_text(file.read_text().replace("* gain[col]", ""))
    refused = command("eval", "my_task", "my_kernel")
    assert refused.status == 1 and refused.out.startswith("incorrect"), refused.out + refused.err


def test_the_walkthrough_runs_up_to_the_export_without_a_gpu(command, steps):
    *before_export, export = steps
    for words in before_export:
        done = command(*words)
        assert done.status == 0, done.out + done.err
    mine, recorded = open_run("runs/mine").attempts, open_run("runs/recorded").attempts
    assert [attempt.origin for attempt in mine] == ["seed", "model", "model"]
    assert mine[0].emulated and recorded[-1].recorded
    assert {attempt.status for attempt in (*mine, *recorded)} == {"needs_gpu"}
    assert command(*export).status == 2 and not Path("my_kernels").exists()
    assert_refused_without_the_gain(command)


@pytest.mark.gpu
def test_the_walkthrough_runs_whole_on_a_gpu(command, steps, machine, on_gpu, tmp_path):
    machine(on_gpu)
    for words in steps:
        # Nothing is exported from the recorded run, so it skips the slow steps that make a winner.
        shortcut = ["--no-confirm", "--tune", "0"] if "recorded" in words else []
        done = command(*words, *shortcut)
        assert done.status == 0, done.out + done.err
    assert open_run("runs/mine").task("my_task").winner.origin == "seed"
    seed, reply = open_run("runs/recorded").attempts
    assert seed.status == "passed" and reply.recorded and reply.verdict.environment

    (install,) = (words for words in shell_lines(WALKTHROUGH) if words[0] == "pip")
    offline = ["-q", "--no-index", "--no-deps", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", *install, *offline], check=True)
    # In strict mode, a call that falls back to PyTorch raises.
    strict = "import my_kernels\nmy_kernels.set_strict()\n"
    run_without_kernelkiln(strict + blocks(WALKTHROUGH, "python")[-1], tmp_path / "site", cwd=tmp_path / "site")
    assert_refused_without_the_gain(command)
