"""Writes a run's open requests as files in OpenAI's batch format, and touches no file that the run did not write."""

import contextlib
import json
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

from kernelkiln.errors import SetupError
from kernelkiln.pipeline.llm.apis import PATHS, request_body
from kernelkiln.pipeline.llm.batch import custom_id, id_pattern, model_of
from kernelkiln.pipeline.llm.routes import ModelRoutes
from kernelkiln.runs.storage.store import Store
from kernelkiln.runs.views.run_summary import REQUESTS_FILE, request_files

# OpenAI's limits on a file, which must also be for one model.
MAX_LINES, MAX_BYTES = 50_000, 200_000_000


def write_requests(store: Store, routes: ModelRoutes) -> None:
    """Rewrites the run's batch files to hold exactly its open requests, and removes them when there is none."""
    written: list[Path] = []
    draft = store.folder / f".requests-{secrets.token_hex(8)}.part"
    try:
        found = request_files(store.folder)
        own = [file for file in found if _is_written_by(store.run_id, file)]
        for lines in _files(store, routes) if store.settings.batch else ():
            # Any foreign file is refused, even one whose name is not needed: it would be submitted with the others.
            if others := [str(file) for file in found if file not in own]:
                raise SetupError(
                    f"The run's requests cannot be written: {', '.join(others)} is in the way, and this run did not "
                    "write it. Move or rename it. The requests are safe in the run."
                )
            name = REQUESTS_FILE.replace(".", f".part{len(written) + 1}.") if written else REQUESTS_FILE
            with draft.open("x", encoding="utf-8") as file:
                file.writelines(lines)
            written.append(draft.replace(store.folder / name))
        for stale in set(own).difference(written):
            stale.unlink()
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise SetupError(
            f"Cannot write {store.folder / REQUESTS_FILE}: {error.strerror}. The requests are safe in the run."
        ) from None


def _is_written_by(run_id: str, file: Path) -> bool:
    """Says whether every line of a file is a request of this run, exactly as `_files` writes it."""
    start = re.compile(rf'\{{"custom_id": "{id_pattern(run_id)}", "method": "POST", '.encode())
    with contextlib.suppress(OSError):
        if file.is_file() and not file.is_symlink() and file.stat().st_size:
            with file.open("rb") as lines:
                return all(map(start.match, lines))
    return False


def _files(store: Store, routes: ModelRoutes) -> Iterator[list[str]]:
    roster, run_id = store.settings.roster, store.run_id
    for model in roster:
        lines: list[str] = []
        size = 0
        for attempt in map(store.attempt, store.open_requests()):
            if attempt.prompt and model_of(attempt, roster) is model:
                body = request_body(attempt.prompt, routes.with_extra_body(model))
                request = {"custom_id": custom_id(run_id, attempt), "method": "POST", "url": f"/v1/{PATHS[model.api]}"}
                line = json.dumps(request | {"body": body}) + "\n"
                if lines and (len(lines) >= MAX_LINES or size + len(line) > MAX_BYTES):
                    yield lines
                    lines, size = [], 0
                lines.append(line)
                size += len(line)
        if lines:
            yield lines
