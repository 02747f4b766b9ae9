"""Prepares the files on a kernel's page: highlighted listings, diffs, downloads and the command that judges them."""

import functools
import io
import json
import shlex
import zipfile
from typing import NamedTuple
from urllib.parse import quote

import pygments
from markupsafe import Markup, escape
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from kernelkiln.records import CUDA_FILE, LAUNCHER_FILE, Task
from kernelkiln.runs.attempt_detail import AttemptDetail
from kernelkiln.runs.views.json_report import evaluation_data
from kernelkiln.tasks.baselines import BASELINES_FOLDER
from kernelkiln.tasks.formats.folder import SETTINGS_FILE, TASK_FILE, settings_text
from kernelkiln.tasks.task_writer import folder_contents

# The lexers' patterns are slow on some texts past these sizes, which are then shown without colour.
MAX_COLOURED, MAX_COLOURED_LINE = 100_000, 1000
DIFF_KINDS = {"+": "added", "-": "removed", "@": "hunk"}
# A task of several files is downloaded as an archive of one folder, so that a run cannot choose a download's name.
TASK_FOLDER, TASK_ARCHIVE = "task", "task.zip"


class Download(NamedTuple):
    label: str
    name: str
    content: str | bytes

    @property
    def address(self) -> str:
        """Returns a data URL, so that the download works offline. Base64 would compress worse."""
        return f"data:application/octet-stream,{quote(self.content, safe='/:,;=()*+')}"


class Reproduction(NamedTuple):
    files: list[str]
    command: str
    """The command that judges the kernel as the run did, in a folder that holds `files`."""
    data_files: list[str]
    """The paths of the task's data files in that folder. They are too large for a page, so the user adds them."""


def reproduction(detail: AttemptDetail) -> Reproduction | None:
    """Returns the downloads and the command that judge an attempt again, or None if it has no kernel."""
    task, kernel = detail.task, detail.attempt.kernel
    if not (kernel and (code := _code_files(detail))):
        return None
    options = detail.eval_options
    if task.scale:
        options += ["--scale", repr(task.scale)]
    if task.inferred:
        options.append("--open-sizes")
    if detail.attempt.kernelbench:
        options += ["--protocol", "kernelbench"]
    files, named = ([TASK_ARCHIVE], TASK_FOLDER) if _needs_folder(task) else ([TASK_FILE, SETTINGS_FILE], TASK_FILE)
    arguments = ["kernelkiln", "eval", named, LAUNCHER_FILE if kernel.form == "module" else CUDA_FILE, *options]
    return Reproduction([*files, *code], shlex.join(arguments), [f"{TASK_FOLDER}/{path}" for path in task.data])


def task_sources(task: Task) -> dict[str, str]:
    """Returns the task's own file, its neighbours and its baselines, by their paths."""
    baselines = {f"{BASELINES_FOLDER}/{name}.py": source for name, source in task.baselines.items()}
    return {task.file_name: task.source, **task.files, **baselines}


def _needs_folder(task: Task) -> bool:
    return bool(task.files or task.baselines or task.data)


def _task_downloads(task: Task) -> list[Download]:
    if not _needs_folder(task):
        settings = settings_text(task.as_requested) or "# All are defaults.\n"
        return [Download("PyTorch", TASK_FILE, task.source), Download("Task settings", SETTINGS_FILE, settings)]
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for path, content in folder_contents(task.model_copy(update={"data": {}})).items():
            archive.writestr(zipfile.ZipInfo(f"{TASK_FOLDER}/{path}"), content, zipfile.ZIP_DEFLATED)
    return [Download("Task folder", TASK_ARCHIVE, packed.getvalue())]


def _code_files(detail: AttemptDetail) -> dict[str, str]:
    """Returns the kernel's files under the two standard names only, so that a run cannot choose a download's name."""
    files = detail.attempt.kernel.files if detail.attempt.kernel else {}
    return {name: files[name] for name in (CUDA_FILE, LAUNCHER_FILE) if name in files}


def downloads(detail: AttemptDetail) -> list[Download]:
    attempt, verdict = detail.attempt, detail.attempt.verdict
    settings = detail.task.model_dump(mode="json", exclude={"source", "files", "baselines"})
    evaluation = {**evaluation_data(detail), "task_settings": settings}
    files = [
        Download("Evaluation", f"evaluation-{attempt.id}.json", json.dumps(evaluation, indent=2)),
        *_task_downloads(detail.task),
    ]
    if kernel := attempt.kernel:
        python = "Launcher" if kernel.form == "native" else "Module"
        code = _code_files(detail)
        files += [Download("CUDA" if name == CUDA_FILE else python, name, text) for name, text in code.items()]
    if verdict and verdict.results:
        profile = {
            "shapes": [
                result.model_dump(mode="json", include={"shape", "timing", "launches", "diagnosis"})
                for result in verdict.results
            ],
            "nsight_compute": verdict.profile and verdict.profile.model_dump(mode="json"),
        }
        files.append(Download("Profile", f"profile-{attempt.id}.json", json.dumps(profile)))
    return files


@functools.lru_cache(maxsize=64)
def code_lines(name: str, text: str) -> list[Markup]:
    text = text.replace("\r\n", "\n").removesuffix("\n")
    lines = text.split("\n")
    pygments_would_alter = "\r" in text or text.startswith("\ufeff")  # it rewrites a CR and drops a BOM
    if pygments_would_alter or len(text) > MAX_COLOURED or max(map(len, lines)) > MAX_COLOURED_LINE:
        return [escape(line) for line in lines]
    lexer = get_lexer_by_name("python" if name.endswith(".py") else "cuda", stripnl=False)
    coloured = pygments.highlight(f"{text}\n", lexer, HtmlFormatter(nowrap=True))
    return [Markup(line) for line in coloured.removesuffix("\n").split("\n")]


def diff_lines(diff: str) -> list[tuple[str, str]]:
    """Pairs each line of a unified diff with its CSS class."""
    return [
        ("file" if line.startswith(("--- attempt-", "+++ attempt-")) else DIFF_KINDS.get(line[:1], ""), line)
        for line in diff.split("\n")
    ]
