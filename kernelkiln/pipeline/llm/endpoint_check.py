"""Checks the model endpoint for `kernelkiln doctor`."""

import contextlib
import os

from kernelkiln.errors import KilnError, SetupError
from kernelkiln.pipeline.llm.endpoint import Endpoint, RequestRejected, is_listed
from kernelkiln.pipeline.llm.keys import KEY_VARIABLE, URL_VARIABLE, read_key
from kernelkiln.pipeline.llm.replies import TIME_LIMIT
from kernelkiln.pipeline.run_toml import MODEL_VARIABLE
from kernelkiln.records import RECORDED_MODEL, Check, Model, Prompt
from kernelkiln.tasks.text import suggest

MAX_MODELS_NAMED = 10
CHECK_PROMPT = Prompt(system="Answer in one word.", user="Say yes.")
# The lowest limit that the Responses API takes, and time for a local server to load its model.
CHECK_TOKENS, CHECK_MINUTES = 16, 2
NO_LIST_STATUSES = (404, 405, 501)


def check_endpoint(model: str | None, base_url: str | None) -> Check:
    """Asks for the list of models, which is free, and sends a paid request only for a model that is not listed."""
    if not (base_url or read_key(URL_VARIABLE) or read_key(KEY_VARIABLE)):
        needless = f"--command, --batch and --model {RECORDED_MODEL} need neither"
        remedy = f"Set {KEY_VARIABLE}, {URL_VARIABLE} or both. {needless}."
        return Check(name="endpoint", state="absent", found="none is set", remedy=remedy)
    model = model or os.environ.get(MODEL_VARIABLE)
    try:
        with contextlib.closing(Endpoint(base_url)) as endpoint:
            return _check(endpoint, None if model == RECORDED_MODEL else model)
    except KilnError as error:
        return Check(name="endpoint", state="broken", found=str(error))


def _check(endpoint: Endpoint, model: str | None) -> Check:
    try:
        listed = endpoint.list_models()
    except RequestRejected as error:
        if not model and error.status not in NO_LIST_STATUSES:
            raise
        listed = []
    if model and not is_listed(model, listed):
        return _check_by_request(endpoint, model, listed)
    if not listed:
        remedy = "Give --model NAME to try a request of a few tokens."
        return Check(name="endpoint", state="absent", found=f"{endpoint.name} has no list of models", remedy=remedy)
    names = ", ".join(listed) if len(listed) <= MAX_MODELS_NAMED else f"{len(listed)} models"
    return Check(name="endpoint", state="ok", found=f"{endpoint.name} answers, and lists {names}")


def _check_by_request(endpoint: Endpoint, model: str, listed: list[str]) -> Check:
    options = Model(name=model, max_tokens=CHECK_TOKENS, reply_minutes=CHECK_MINUTES)
    try:
        reply = endpoint.complete_once(CHECK_PROMPT, options)
        if reply.finish_reason == TIME_LIMIT:
            raise SetupError(f"{endpoint.name} gave no reply in {CHECK_MINUTES} minutes.")
    except SetupError as error:
        found = f"{model} is not listed, and a request failed. {error}" if listed else str(error)
        return Check(name="endpoint", state="broken", found=found, remedy=suggest(model, listed).strip())
    return Check(name="endpoint", state="ok", found=f"{endpoint.name} answers a request to {model}")
