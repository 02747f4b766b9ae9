"""Requests out, and results in, as files in OpenAI's batch format."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.errors import InputError, SetupError
from kernelkiln.pipeline.replies.chat import FILTERED, BadBody, as_asked, error_text, field, read_reply, request_body
from kernelkiln.pipeline.replies.failures import kind_of
from kernelkiln.pipeline.replies.keys import without_keys
from kernelkiln.records import Attempt, Model, Reply
from kernelkiln.runs.store import Store
from kernelkiln.runs.summary import REQUESTS_FILE, request_files
from kernelkiln.tasks.text import json_values, read_text

# OpenAI's limits on a file, which must also be for one model.
MAX_LINES, MAX_BYTES = 50_000, 200_000_000
# Results are larger than their requests.
MAX_RESULTS_BYTES = 2**30


@dataclass(frozen=True)
class Result:
    custom_id: str
    outcome: Reply | str
    """A reply, or why the request failed."""
    too_long: bool = False


@dataclass(frozen=True)
class Imported:
    notes: list[str]
    too_long: set[int]
    """Open requests that the model's context did not hold."""


def custom_id(run_id: str, attempt: Attempt) -> str:
    """A request that was changed gets a new one, so that an answer to the old one is not taken for its own."""
    revision = attempt.prompt.revision if attempt.prompt else 0
    return f"kiln-{run_id}-{attempt.id}" + (f"-{revision}" if revision else "")


def write_requests(store: Store) -> None:
    """The files hold exactly the requests that still wait, and are removed when none does."""
    written: list[Path] = []
    draft = store.folder / "requests.part"
    try:
        for lines in _files(store) if store.settings.batch else ():
            name = REQUESTS_FILE.replace(".", f".part{len(written) + 1}.") if written else REQUESTS_FILE
            with draft.open("w", encoding="utf-8") as file:
                file.writelines(lines)
            written.append(draft.replace(store.folder / name))
        for stale in set(request_files(store.folder)).difference(written):
            stale.unlink()
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise SetupError(
            f"Cannot write {store.folder / REQUESTS_FILE}: {error.strerror}. The requests are safe in the run."
        ) from None


def _files(store: Store) -> Iterator[list[str]]:
    roster, run_id = store.settings.roster, store.run_id
    for model in roster:
        lines: list[str] = []
        size = 0
        for attempt in map(store.attempt, store.open_requests()):
            if attempt.prompt and _model_of(attempt, roster) is model:
                body = request_body(attempt.prompt, model, "max_completion_tokens")
                request = {"custom_id": custom_id(run_id, attempt), "method": "POST", "url": "/v1/chat/completions"}
                line = json.dumps(request | {"body": body}) + "\n"
                if lines and (len(lines) >= MAX_LINES or size + len(line) > MAX_BYTES):
                    yield lines
                    lines, size = [], 0
                lines.append(line)
                size += len(line)
        if lines:
            yield lines


def read_results(path: Path, roster: Iterable[Model] = ()) -> list[Result]:
    """Reads the whole file before any of it is used, so that a bad one changes nothing."""
    results = []
    for line, entry in json_values(without_keys(read_text(path, MAX_RESULTS_BYTES), roster), path):
        name = field(entry, "custom_id")
        if not isinstance(entry, dict) or not isinstance(name, str):
            raise InputError(f"{path}, line {line}: a batch result needs a custom_id.")
        if "response" not in entry and "error" not in entry:
            hint = " This looks like the requests file." if "body" in entry else ""
            raise InputError(f"{path}, line {line}: a batch result needs a response or an error.{hint}")
        results.append(_result(name, entry))
    if not results:
        raise InputError(f"{path} holds no results.")
    return results


def import_results(store: Store, results: Sequence[Result], path: Path) -> Imported:
    """Stores each awaited reply, and says what became of the lines. A second import changes nothing."""
    run_id, roster, known = store.run_id, store.settings.roster, store.requests()
    found = ((re.fullmatch(rf"kiln-{run_id}-(\d{{1,18}})(-\d+)?", result.custom_id), result) for result in results)
    own = [(int(match[1]), result) for match, result in found if match and int(match[1]) in known]
    if not own:
        raise InputError(
            f"{path} answers no request of this run: its ids are like {results[0].custom_id!r}, "
            f"and this run's start with 'kiln-{run_id}-'."
        )
    still_open = set(store.open_requests())
    before = len(still_open)
    with store.transaction():
        for number, result in own:
            if isinstance(result.outcome, Reply) and number in still_open:
                attempt, reply = store.attempt(number), result.outcome
                if result.custom_id != custom_id(run_id, attempt):  # it answers the request as it was before
                    store.update_attempt(number, model=reply.model)
                elif (model := _model_of(attempt, roster)).name == attempt.model:
                    reply = as_asked(reply, model, model.temperature)
                store.update_attempt(number, reply=reply)
                still_open.remove(number)
    notes = [f"Imported {before - len(still_open)} new replies from {len(results)} results."]
    if foreign := len(results) - len(own):
        notes.append(f"{foreign} results belong to another run, and were left out.")
    failed = [
        (n, result) for n, result in own if n in still_open and result.custom_id == custom_id(run_id, store.attempt(n))
    ]
    notes += [f"The request of attempt {number} failed, and stays open: {result.outcome}" for number, result in failed]
    return Imported(notes, {number for number, result in failed if result.too_long})


def _model_of(attempt: Attempt, roster: Sequence[Model]) -> Model:
    return next((model for model in roster if model.name == attempt.model), roster[0])


def _result(name: str, entry: dict[str, object]) -> Result:
    body = entry if entry.get("error") else field(entry, "response", "body")
    try:
        return Result(name, read_reply(body, "batch"))
    except BadBody as error:
        status = field(entry, "response", "status_code")
        kind = kind_of(status if isinstance(status, int) else None, error.body)
        if kind == "filtered":
            return Result(name, Reply(text="", source="batch", finish_reason=FILTERED))
        return Result(name, error_text(entry) if entry.get("error") else str(error), kind == "too_long")
