"""Chooses a run's settings from its arguments, a run.toml and the stored settings. Each of these wins over the next."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, model_validator

from kernelkiln.errors import InputError
from kernelkiln.pipeline.llm.command import Program
from kernelkiln.pipeline.llm.providers import checked_address
from kernelkiln.pipeline.llm.routes import ModelAccess, ModelRoutes, as_stored, next_destination
from kernelkiln.prompts.render import PromptRenderer, read_templates
from kernelkiln.records import Model, Record, Settings
from kernelkiln.tasks.text import read_toml, resolve_path, validate

MODEL_VARIABLE = "KERNELKILN_MODEL"
# These describe one model, so they are dropped when the run changes to another.
PER_MODEL_KEYS = ("prices", "context_tokens", "extra_body", "api")
# The run's results rest on these, so they stay even when they are taken out of the file.
STICKY_KEYS = {"cold", "dtype", "scale", "backward", "fixed_sizes", "protocol"}
COMMAND_ONLY_KEYS = ("out", "seed", "seeds", "replies", "max_minutes", "dry_run")
# The run keeps these settings itself, and a user cannot set them.
INTERNAL_KEYS = ("from_file", "destination")
ACCESS_KEYS = ("base_url", "command")
SHELL_OPERATORS = ("|", "||", "&&", ";", "<", ">", ">>", "2>", "2>&1")
MAX_SHOWN = 60
# KernelBench's samples are independent answers to one prompt, each a file for load_inline.
KERNELBENCH_SETTINGS = {"policy": "best_of_n", "cold": True, "language": "load_inline", "profile": False}


def _as_list(given: object) -> object:
    items = given if isinstance(given, list | tuple) else [given]
    return [str(item) if isinstance(item, Path) else item for item in items]


def _split_numbers(given: object) -> object:
    return given.replace(",", " ").split() if isinstance(given, str) else _as_list(given)


def _split_command(given: object) -> object:
    """Splits a command into words by a shell's rules for quotes. Nothing in it is expanded."""
    if isinstance(given, str) and "\xa0" in given:
        raise ValueError("it has a non-breaking space. Type the space again, or give a list of words")
    words = shlex.split(given) if isinstance(given, str) else _as_list(given)
    assert isinstance(words, list)
    if isinstance(given, str) and (operator := next((word for word in words if word in SHELL_OPERATORS), None)):
        raise ValueError(f"no shell runs it, so {operator} would not work. Put the command in a script")
    if not (words and words[0]) or any("\0" in str(word) for word in words):
        raise ValueError('it needs a program and its arguments, as in "python ask.py"')
    return words


class _AccessFields(Record):
    base_url: Annotated[str, AfterValidator(checked_address)] | None = None
    command: Annotated[list[str], BeforeValidator(_split_command)] | None = None

    @model_validator(mode="after")
    def _check_exclusive(self) -> Self:
        if self.base_url and self.command:
            raise ValueError("give either base_url or command, not both")
        return self


class _ModelEntry(Model, _AccessFields):
    name: str = Field(min_length=1)


class _RunToml(Settings, _AccessFields):
    """The keys of a run.toml: the stored settings, and those that hold for one command only."""

    tasks: Annotated[list[str], BeforeValidator(_as_list)] = []
    devices: Annotated[list[int], BeforeValidator(_split_numbers)] = []
    confirm: bool = True
    until: Literal["replied", "judged"] = "judged"
    ray: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] | None = None
    learn_from: Annotated[list[str], BeforeValidator(_as_list)] = []
    models: tuple[_ModelEntry, ...] = ()


@dataclass(frozen=True)
class ChosenSettings:
    """The settings to store, and the choices that hold for this command only."""

    settings: Settings
    given: frozenset[str]
    tasks: list[str]
    """The tasks that a run.toml lists, as it writes them."""
    routes: ModelRoutes
    devices: list[int]
    learn_from: list[Path]
    confirm: bool
    judges: bool
    ray: str | None
    """The address of a Ray cluster."""


def choose_settings(
    file: Path | None, options: Mapping[str, Any], earlier: Settings | None, has_asked: bool = False
) -> ChosenSettings:
    """Merges the three sources. An option of None is unset. `has_asked` says whether the run holds any request."""
    in_file = _read(read_toml(file), file) if file else {}
    own = _read({key: value for key, value in options.items() if value is not None}, None)
    if own.keys() & ACCESS_KEYS:
        in_file = {key: value for key, value in in_file.items() if key not in ACCESS_KEYS}
    given = _override(in_file, own)
    if in_file.get("hints") and own.get("hints"):
        given["hints"] = in_file["hints"] | own["hints"]
    shared, by_model = _take_access(given), {}
    for model in given.get("models", ()):
        by_model[model["name"]] = access = _take_access(model)
        if access.base_url or access.program:
            model["has_own_address"] = True
    with_bodies = [found for found in (given, *given.get("models", ())) if "extra_body" in found]
    extra_bodies = {found.get("name"): found["extra_body"] for found in with_bodies}
    for found in with_bodies:
        found["extra_body"] = as_stored(found["extra_body"])
    tasks, devices, learn_from = (given.pop(key, []) for key in ("tasks", "devices", "learn_from"))
    confirm, until, ray = given.pop("confirm", True), given.pop("until", None), given.pop("ray", None)
    if ray and devices:
        raise InputError("--devices chooses among this machine's GPUs, and --ray uses a cluster's. Give one of them.")
    values = (earlier or Settings(model=os.environ.get(MODEL_VARIABLE) or None)).model_dump()
    from_file = set(values["from_file"])
    if file:
        values = {key: value for key, value in values.items() if key not in from_file - STICKY_KEYS - in_file.keys()}
        from_file = in_file.keys() & Settings.model_fields.keys()
    values["from_file"] = sorted(from_file - own.keys())
    if given.keys() & {"model", "models"}:
        values["batch"] = False  # naming a model without --batch asks for its endpoint
    values |= _protocol_defaults(given, values, has_asked)
    settings = validate(Settings, _override(values, given), "options")
    _check_workable(settings)
    if shared.program and all(model.has_own_address for model in settings.resolved_models):
        raise InputError("No model would use the command, since each has its own. Give it another name with --model.")
    destination = next_destination(settings, shared.base_url, bool(shared.program), earlier if has_asked else None)
    return ChosenSettings(
        settings.model_copy(update={"destination": destination}),
        frozenset(given),
        tasks,
        ModelRoutes(shared, by_model, extra_bodies, destination, bool(given.keys() & {"model", "models"})),
        devices,
        list(map(Path, learn_from)),
        confirm,
        until != "replied",
        ray,
    )


def _protocol_defaults(given: Mapping[str, Any], values: Mapping[str, Any], has_asked: bool) -> dict[str, Any]:
    """Returns the settings that the protocol implies. A run that has requests, or the protocol, keeps its own."""
    if not (given.get("protocol") or values.get("protocol")):
        return {}
    is_new = not (has_asked or values.get("protocol"))
    return {key: value for key, value in KERNELBENCH_SETTINGS.items() if is_new or key not in values} | {"tune": 0}


def describe_changes(before: Settings, after: Settings) -> list[str]:
    def shown(value: object) -> str:
        return "unset" if value in (None, {}, []) else str(value)

    old, new = (settings.model_dump(mode="json", exclude_none=True) for settings in (before, after))
    found = []
    for key in Settings.model_fields:
        if old.get(key) != new.get(key) and key not in INTERNAL_KEYS:
            was, now = shown(old.get(key)), shown(new.get(key))
            found.append(key if len(was + now) > MAX_SHOWN or key == "extra_body" else f"{key} from {was} to {now}")
    return found


def _read(values: dict[str, Any], file: Path | None) -> dict[str, Any]:
    def path(name: str | Path) -> Path:
        return resolve_path(file, str(name)) if file else Path(name)

    if file and (key := next((key for key in COMMAND_ONLY_KEYS if key in values), None)):
        raise InputError(f"{file}: {key} is an option of the command, and does not go in the file.")
    if key := next((key for key in INTERNAL_KEYS if key in values), None):
        raise InputError(f"{file or 'options'}: {key} is kept by the run itself, and cannot be set.")
    if isinstance(folder := values.get("templates"), str | Path):
        values["templates"] = read_templates(path(folder)) if folder else {}
    if isinstance(hints := values.get("hints"), str | list | tuple):
        values["hints"] = {"*": hints} if hints else {}
    if isinstance(hints := values.get("hints"), dict):
        values["hints"] = {pattern: _joined(text) for pattern, text in hints.items()}
    if isinstance(models := values.get("models"), list | tuple):
        values["models"] = [{"name": model} if isinstance(model, str) else model for model in models]
    found = validate(_RunToml, values, file or "options").model_dump(exclude_unset=True)
    if found.get("command") and not found.keys() & {"model", "models"}:
        found["model"] = Path(found["command"][0]).name
    for entry in (entry for entry in (found, *found.get("models", ())) if entry.get("command")):
        entry["command"] = Program(tuple(entry["command"]), file.parent if file else Path())
    return found | ({"learn_from": list(map(path, found["learn_from"]))} if "learn_from" in found else {})


def _take_access(entry: dict[str, Any]) -> ModelAccess:
    """Removes the server's address and the command, which a run must not store, and returns them."""
    return ModelAccess(entry.pop("base_url", None), entry.pop("command", None), entry.get("key_variable"))


def _override(values: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Overrides `values` with `given`. Naming one of several models keeps only that one, with its own options."""
    if "models" in given:
        return {key: value for key, value in values.items() if key != "model"} | given
    if "model" not in given or given["model"] == values.get("model"):
        return values | given
    if kept := [model for model in values.get("models", ()) if model["name"] == given["model"]]:
        return values | given | {"model": None, "models": kept}
    dropped = ("models", *PER_MODEL_KEYS) if values.get("model") or values.get("models") else ()
    return {key: value for key, value in values.items() if key not in dropped} | given


def _check_workable(settings: Settings) -> None:
    PromptRenderer(settings.templates)
    for model in settings.resolved_models:
        name = model.name or "the model"
        if settings.budget.money is not None and not model.prices:
            raise InputError(f"A budget of money needs prices for {name}, as in: prices = {{input = 2.5, output = 10}}")
        if model.context_tokens and (model.max_tokens or 0) >= model.context_tokens:
            raise InputError(f"max_tokens leaves no room for a prompt in the context_tokens of {name}.")


def _joined(text: object) -> object:
    if isinstance(text, list | tuple) and all(isinstance(part, str) for part in text):
        return "\n\n".join(text)
    return text
