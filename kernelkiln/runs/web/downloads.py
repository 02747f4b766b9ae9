"""The files that a kernel's view offers. Each is in its link, so they work offline too."""

import json
from typing import NamedTuple
from urllib.parse import quote

from kernelkiln.records import CUDA_FILE
from kernelkiln.runs.dossier import Dossier
from kernelkiln.runs.report import evaluation_data
from kernelkiln.tasks.formats.folder import TASK_FILE


class Download(NamedTuple):
    label: str
    name: str
    text: str

    @property
    def address(self) -> str:
        """Not in base64, which would compress worse."""
        return f"data:application/octet-stream,{quote(self.text, safe='/:,;=()*+')}"


def downloads(dossier: Dossier) -> list[Download]:
    """A kernel's files keep their names, since its launcher finds the source by name."""
    attempt, verdict = dossier.attempt, dossier.attempt.verdict
    evaluation = {**evaluation_data(dossier), "task_settings": dossier.task.model_dump(mode="json", exclude={"source"})}
    found = [
        Download("Evaluation", f"evaluation-{attempt.id}.json", json.dumps(evaluation, indent=2)),
        Download("PyTorch", TASK_FILE, dossier.task.source),
    ]
    if kernel := attempt.kernel:
        python = "Launcher" if kernel.form == "native" else "Module"
        found += [Download("CUDA" if name == CUDA_FILE else python, name, text) for name, text in kernel.files.items()]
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
