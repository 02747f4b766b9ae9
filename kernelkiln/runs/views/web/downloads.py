"""The files that a kernel's view offers. Each is in its link, so they work offline too."""

import json
import shlex
from typing import NamedTuple
from urllib.parse import quote

from kernelkiln.records import CUDA_FILE, LAUNCHER_FILE
from kernelkiln.runs.attempt_detail import AttemptDetail
from kernelkiln.runs.views.json_report import evaluation_data
from kernelkiln.tasks.formats.folder import SETTINGS_FILE, TASK_FILE, settings_text


class Download(NamedTuple):
    label: str
    name: str
    text: str

    @property
    def address(self) -> str:
        """Not in base64, which would compress worse."""
        return f"data:application/octet-stream,{quote(self.text, safe='/:,;=()*+')}"


class Reproduction(NamedTuple):
    files: list[str]
    command: str
    """Judges the kernel as the run did, in a folder that holds those downloads."""


def reproduction(dossier: AttemptDetail) -> Reproduction | None:
    """None if there is no kernel."""
    task, kernel = dossier.task, dossier.attempt.kernel
    if not (kernel and (code := _code_files(dossier))):
        return None
    options = dossier.eval_options
    if task.scale:
        options += ["--scale", repr(task.scale)]
    if dossier.attempt.kernelbench:
        options += ["--protocol", "kernelbench"]
    words = ["kernelkiln", "eval", TASK_FILE, LAUNCHER_FILE if kernel.form == "module" else CUDA_FILE, *options]
    return Reproduction([TASK_FILE, SETTINGS_FILE, *code], shlex.join(words))


def _code_files(dossier: AttemptDetail) -> dict[str, str]:
    """They keep their names, which the launcher needs. A run file cannot choose any other name for a download."""
    files = dossier.attempt.kernel.files if dossier.attempt.kernel else {}
    return {name: files[name] for name in (CUDA_FILE, LAUNCHER_FILE) if name in files}


def downloads(dossier: AttemptDetail) -> list[Download]:
    attempt, verdict = dossier.attempt, dossier.attempt.verdict
    evaluation = {**evaluation_data(dossier), "task_settings": dossier.task.model_dump(mode="json", exclude={"source"})}
    found = [
        Download("Evaluation", f"evaluation-{attempt.id}.json", json.dumps(evaluation, indent=2)),
        Download("PyTorch", TASK_FILE, dossier.task.source),
        Download("Task settings", SETTINGS_FILE, settings_text(dossier.task.as_requested) or "# All are defaults.\n"),
    ]
    if kernel := attempt.kernel:
        python = "Launcher" if kernel.form == "native" else "Module"
        code = _code_files(dossier)
        found += [Download("CUDA" if name == CUDA_FILE else python, name, text) for name, text in code.items()]
    if verdict and verdict.results:
        profile = {
            "shapes": [
                result.model_dump(mode="json", include={"shape", "timing", "launches", "diagnosis"})
                for result in verdict.results
            ],
            "nsight_compute": verdict.profile and verdict.profile.model_dump(mode="json"),
        }
        found.append(Download("Profile", f"profile-{attempt.id}.json", json.dumps(profile)))
    return found
