"""How many native candidates one GPU judges in an hour, with replies waiting. Needs a GPU.

The replies hold the model-written kernels of runs/h200, each made unlike the others so that no build is cached. All
pass, and a pass takes longer than a refusal. The time is of the `run` that imports them, from its start to its last
verdict. It goes on from a copy of that run, so the tasks are prepared. Tuning and Nsight Compute are off.
"""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import tempfile
import time
from pathlib import Path

from verdict_time import RUN

import kernelkiln
from kernelkiln.cli.output import tell
from kernelkiln.prompts.feedback import files
from kernelkiln.records import CUDA_FILE, Attempt, Kernel

REPLIES_A_TASK = 24


def usable(attempt: Attempt) -> Kernel | None:
    """Less those that wait for other blocks with no limit."""
    cuda = attempt.kernel.files[CUDA_FILE] if attempt.kernel and attempt.reply else ""
    return attempt.kernel if cuda and ("} while (" not in cuda or "__trap" in cuda) else None


def result(request: dict[str, str], kernel: Kernel) -> str:
    cuda = f"{kernel.files[CUDA_FILE]}\nconstexpr int unlike_{secrets.token_hex()} = 0;\n"
    body = {"choices": [{"message": {"content": files(Kernel(files=kernel.files | {CUDA_FILE: cuda}))}}]}
    return json.dumps({"custom_id": request["custom_id"], "response": {"status_code": 200, "body": body}}) + "\n"


class AllJudged(Exception):
    pass


def main() -> None:
    real = kernelkiln.open_run(RUN)
    kernels = {name: itertools.cycle(filter(None, map(usable, part.attempts))) for name, part in real.tasks.items()}
    options = {"policy": "best_of_n", "tune": 0, "profile": False, "devices": 0}
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(RUN / "run.sqlite", folder)
        attempts = real.settings.attempts + REPLIES_A_TASK
        run = kernelkiln.run([], folder, batch=True, attempts=attempts, progress=tell, **options)
        requests = map(json.loads, Path(folder, "requests.jsonl").read_text().splitlines())
        asked = [attempt for attempt in run.attempts if attempt.status == "needs_reply"]
        lines = [result(request, next(kernels[a.task])) for request, a in zip(requests, asked, strict=True)]
        (results := Path(folder, "results.jsonl")).write_text("".join(lines))
        began, verdicts = time.perf_counter(), []

        def note(line: str) -> None:
            tell(f"{time.perf_counter() - began:.1f} s: {line}")
            if ": passed, " in line:
                verdicts.append(time.perf_counter() - began)
            if len(verdicts) == len(asked):
                raise AllJudged

        with contextlib.suppress(AllJudged):
            kernelkiln.run([], folder, replies=results, progress=note, **options)
    assert len(verdicts) == len(asked), f"only {len(verdicts)} of {len(asked)} passed"
    print(f"{run.environment}, {os.cpu_count()} cores")
    print(f"{len(asked)} candidates in {verdicts[-1]:.1f} s: {3600 * len(asked) / verdicts[-1]:.0f} an hour.")
    steady = 3600 * (len(asked) - 1) / (verdicts[-1] - verdicts[0])
    print(f"The first verdict came after {verdicts[0]:.1f} s, and the rest at {steady:.0f} an hour.")


if __name__ == "__main__":
    main()
