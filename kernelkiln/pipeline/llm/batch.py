"""Writes a run's open requests, and imports their results, as files in OpenAI's batch format."""

import contextlib
import json
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.errors import InputError, SetupError
from kernelkiln.pipeline.llm.apis import PATHS, read_body, request_body
from kernelkiln.pipeline.llm.keys import Secrets
from kernelkiln.pipeline.llm.replies import OverLimit, PartialReply, annotate, field
from kernelkiln.pipeline.llm.retries import FINISH_REASONS, BadBody, classify_error, error_text, needs_responses
from kernelkiln.pipeline.llm.routes import ModelRoutes
from kernelkiln.records import Attempt, Model, Reply
from kernelkiln.runs.storage.store import Store
from kernelkiln.runs.views.run_summary import REQUESTS_FILE, request_files
from kernelkiln.tasks.text import json_values, read_text

# Results are larger than their requests.
MAX_RESULTS_BYTES = 2**30
# OpenAI's limits on a file, which must also be for one model.
MAX_LINES, MAX_BYTES = 50_000, 200_000_000


@dataclass(frozen=True)
class BatchResult:
    custom_id: str
    outcome: Reply | str
    """The reply, or else the server's error message, which is only shown."""
    too_long: bool = False


@dataclass(frozen=True)
class ImportSummary:
    notes: list[str]
    too_long: set[int]
    """The attempts whose requests are still open because they exceeded the model's context."""


def custom_id(run_id: str, attempt: Attempt) -> str:
    """Gives a request's id. A revised request gets a new id, so that a reply to the old prompt can be told apart."""
    revision = attempt.prompt.revision if attempt.prompt else 0
    return f"kiln-{run_id}-{attempt.id}" + (f"-{revision}" if revision else "")


def id_pattern(run_id: str) -> str:
    """Gives a regex for every `custom_id` of a run. Its first group is the attempt's number."""
    return rf"kiln-{re.escape(run_id)}-(\d{{1,18}})(-\d+)?"


def read_results(path: Path, secrets: Secrets) -> list[BatchResult]:
    """Reads the whole file before any of it is used, so that a bad one changes nothing."""
    results = []
    for line, entry in json_values(read_text(path, MAX_RESULTS_BYTES), path):
        name = field(entry, "custom_id")
        if not isinstance(entry, dict) or not isinstance(name, str):
            raise InputError(f"{path}, line {line}: a batch result needs a custom_id.")
        if "response" not in entry and "error" not in entry:
            hint = " This looks like the requests file." if "body" in entry else ""
            raise InputError(f"{path}, line {line}: a batch result needs a response or an error.{hint}")
        results.append(_result(name, entry, secrets))
    if not results:
        raise InputError(f"{path} holds no results.")
    return results


def import_results(store: Store, results: Sequence[BatchResult], path: Path, secrets: Secrets) -> ImportSummary:
    """Stores each awaited reply, and says what became of the lines. A second import changes nothing."""
    run_id, resolved_models, known = store.run_id, store.settings.resolved_models, store.requests()
    found = ((re.fullmatch(id_pattern(run_id), result.custom_id), result) for result in results)
    own = [(int(match[1]), result) for match, result in found if match and int(match[1]) in known]
    if not own:
        raise InputError(
            f"{path} answers no request of this run: its ids are like {secrets.redact(results[0].custom_id)!r}, "
            f"and this run's start with 'kiln-{run_id}-'."
        )
    still_open = set(store.open_requests())
    before = len(still_open)
    with store.transaction():
        for number, result in own:
            if isinstance(result.outcome, Reply) and number in still_open:
                attempt = store.attempt(number)
                assert attempt.prompt
                reply = secrets.redact_reply(result.outcome, attempt.prompt)
                if result.custom_id != custom_id(run_id, attempt):  # it answers the request as it was before
                    store.update_attempt(number, model=reply.model)
                elif (model := model_of(attempt, resolved_models)).name == attempt.model:
                    reply = annotate(reply, attempt.prompt, model, model.temperature)
                store.update_attempt(number, reply=reply)
                still_open.remove(number)
    notes = [f"Imported {before - len(still_open)} new replies from {len(results)} results."]
    if foreign := len(results) - len(own):
        notes.append(f"{foreign} results belong to another run, and were left out.")
    unanswered = ((number, result) for number, result in own if number in still_open)
    failed = [(n, result) for n, result in unanswered if result.custom_id == custom_id(run_id, store.attempt(n))]
    notes += [f"The request of attempt {number} failed, and stays open: {result.outcome}" for number, result in failed]
    return ImportSummary(notes, {number for number, result in failed if result.too_long})


def model_of(attempt: Attempt, resolved_models: Sequence[Model]) -> Model:
    """Gives the model that an attempt names, or the run's first model if that one is no longer in the run."""
    return next((model for model in resolved_models if model.name == attempt.model), resolved_models[0])


def _result(name: str, entry: dict[str, object], secrets: Secrets) -> BatchResult:
    partial = PartialReply("batch")
    try:
        read_body({"error": entry["error"]} if entry.get("error") else field(entry, "response", "body"), partial)
    except OverLimit as limit:
        return BatchResult(name, partial.as_reply(limit.finish_reason))
    except BadBody as error:
        status, body = field(entry, "response", "status_code"), secrets.redact_json(error.body)
        kind = classify_error(status if isinstance(status, int) else None, body, has_text=bool(partial.characters))
        if kind in FINISH_REASONS:
            return BatchResult(name, partial.as_reply(FINISH_REASONS[kind]))
        advice = " Give --api responses to write it for that API." if needs_responses(body) else ""
        return BatchResult(name, (error_text(body) or str(error)) + advice, kind == "too_long")
    return BatchResult(name, partial.as_reply())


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
    resolved_models, run_id = store.settings.resolved_models, store.run_id
    for model in resolved_models:
        lines: list[str] = []
        size = 0
        for attempt in map(store.attempt, store.open_requests()):
            if attempt.prompt and model_of(attempt, resolved_models) is model:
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
