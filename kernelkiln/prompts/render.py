"""Renders prompts from the templates. Text that all requests share comes first, for servers' prefix caches."""

import dataclasses
import fnmatch
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import jinja2.meta
import jinja2.sandbox
import pydantic

from kernelkiln.errors import InputError
from kernelkiln.prompts import feedback
from kernelkiln.prompts.device_library import library_summary
from kernelkiln.records import (
    NATIVE_LANGUAGES,
    Attempt,
    Baselines,
    Environment,
    Example,
    Gpu,
    Intent,
    Language,
    Prompt,
    ShapeResult,
    Task,
    TaskFacts,
    Timing,
    Verdict,
)
from kernelkiln.tasks.kernel_reader import read_kernel
from kernelkiln.tasks.neighbours import reference_files
from kernelkiln.tasks.text import read_text, suggest

TEMPLATES = Path(__file__).with_name("templates")
EXAMPLE, TILE_EXAMPLE, WGMMA_EXAMPLE = map(Path(__file__).with_name, ("example", "tile_example", "wgmma_example"))
ONE_FILE_EXAMPLES = Path(__file__).with_name("one_file_examples")
ANGLES = "angles.txt"
TEMPLATE_FUNCTIONS = (feedback.baseline_table, feedback.feedback, feedback.fenced, feedback.files, library_summary)
PYDANTIC_NAMES = frozenset(dir(pydantic.BaseModel))
# Prose takes about four bytes a token and code about three, so this errs on the long side.
BYTES_PER_TOKEN = 3


@dataclass(frozen=True)
class PromptContext:
    """The variables that the templates get for one request."""

    intent: Intent
    task: Task
    facts: TaskFacts
    gpu: Gpu
    baselines: Baselines | None = None
    ledger: Sequence[str] = ()
    examples: Sequence[Example] = ()
    parent: Attempt | None = None
    other_parent: Attempt | None = None
    twin: int = 0
    """How many open requests would otherwise have the same prompt. It picks a line of angles.txt to vary this one."""
    short: bool = False
    """Whether to leave out the device library, the diagnosis, and all but the start of a long fault."""
    guided: bool = True
    """Whether to give the guide to techniques, and the device library's example."""
    language: Language = "cuda"
    protocol: str | None = None
    prefers_memory: bool = False
    """Whether the run ranks kernels by peak memory first."""


class _TemplateSandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox, needed because a run file stores its templates and may come from someone else."""

    def is_safe_attribute(self, obj: object, attr: str, value: object) -> bool:
        # Some of pydantic's own methods read files or unpickle.
        is_from_pydantic = isinstance(obj, pydantic.BaseModel) and attr in PYDANTIC_NAMES
        return not is_from_pydantic and super().is_safe_attribute(obj, attr, value)


class PromptRenderer:
    """Renders prompts. `templates` replace the built-in ones of their names. `hints` are keyed by task patterns."""

    def __init__(self, templates: Mapping[str, str] | None = None, hints: Mapping[str, str] | None = None) -> None:
        self._texts = {file.name: file.read_text(encoding="utf-8") for file in TEMPLATES.iterdir()}
        self._texts.update(templates or {})
        self._hints = hints or {}
        self._jinja = _TemplateSandbox(
            loader=jinja2.DictLoader(self._texts), undefined=jinja2.StrictUndefined, trim_blocks=True
        )
        self._jinja.globals.update({helper.__name__: helper for helper in TEMPLATE_FUNCTIONS})
        self._jinja.globals.update(neighbours=reference_files, wgmma_example=read_kernel(WGMMA_EXAMPLE))
        self._jinja.globals.update(example=read_kernel(EXAMPLE), tile_example=read_kernel(TILE_EXAMPLE))
        examples = map(read_kernel, ONE_FILE_EXAMPLES.glob("*.py"))
        self._jinja.globals.update(one_file_examples={kernel.language: kernel for kernel in examples})
        for name in sorted((templates or {}).keys() - {ANGLES}):
            self._check(name)

    def render(self, brief: PromptContext) -> Prompt:
        angles = [line for line in self._texts[ANGLES].splitlines() if line.strip()]
        values = vars(brief) | {
            "is_native": brief.language in NATIVE_LANGUAGES,
            "angle": angles[(brief.twin - 1) % len(angles)] if brief.twin and angles else None,
            "hints": [text for pattern, text in self._hints.items() if matches_task(brief.task.name, pattern)],
        }
        try:
            system, user = (self._jinja.get_template(name).render(values) for name in ("system.md.j2", "task.md.j2"))
        except Exception as error:
            wanted = f"a {brief.intent} prompt for {brief.task.name}"
            raise InputError(f"The templates cannot give {wanted}: {error}.") from None
        if brief.language == "tile" and "__tile_global__" not in system + user:
            raise InputError("Your templates do not ask for Tile kernels. Start again from the built-in system.md.j2.")
        return Prompt(system=system.strip(), user=user.strip(), language=brief.language)

    def _check(self, name: str) -> None:
        try:
            self._jinja.get_template(name)
            used = jinja2.meta.find_undeclared_variables(self._jinja.parse(self._texts[name]))
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"The template {name}, line {error.lineno}: {error.message}") from None
        known = {*PromptContext.__dataclass_fields__, "angle", "hints", "is_native"}
        for unknown in sorted(used - known):
            raise InputError(f"The template {name} uses {unknown}, which it is not given.{suggest(unknown, known)}")


def matches_task(task: str, pattern: str) -> bool:
    return task == pattern or fnmatch.fnmatchcase(task, pattern)


def read_templates(folder: Path) -> dict[str, str]:
    known = [file.name for file in TEMPLATES.iterdir()]
    if not folder.is_dir():
        raise InputError(f"There is no folder of templates at {folder}.")
    for file in folder.glob("[!.]*.j2"):
        if file.name not in known:
            raise InputError(f"{file} replaces no template.{suggest(file.name, known)}")
    if not (found := {name: read_text(folder / name) for name in sorted(known) if (folder / name).exists()}):
        raise InputError(f"{folder} holds no template.{suggest('', known)}")
    for name, text in found.items():
        if name != ANGLES and not text.strip():
            raise InputError(f"{folder / name} is empty. Delete it, or write {{# nothing #}} in it if that is meant.")
    return found


def count_tokens(*texts: str) -> int:
    """Estimates a token count from the size in bytes, since servers do not share their tokenizers."""
    return math.ceil(sum(len(text.encode(errors="replace")) for text in texts) / BYTES_PER_TOKEN)


def prompt_tokens(prompt: Prompt) -> int:
    return count_tokens(prompt.system, prompt.user)


def check_templates(prompter: PromptRenderer, bare: PromptContext) -> None:
    """Renders a prompt of each intent, and so raises any InputError that the real prompts would."""
    kernel, timing = read_kernel(EXAMPLE), Timing(samples_us=(1, 1), wall_us=1)
    results = tuple(
        ShapeResult(shape=shape.name, weight=shape.weight, timing=timing, baselines_us={"eager": 1}, floor_us=1)
        for shape in bare.task.timed_shapes
    )
    environment = Environment(gpu=bare.gpu, torch="", triton=None, nvrtc="", driver_cuda="")
    passed, failed = (
        Attempt(id=1, task=bare.task.name, origin="model", kernel=kernel, verdict=verdict)
        for verdict in (
            Verdict(status="passed", reason="", environment=environment, results=results),
            Verdict(status="incorrect", reason=""),
        )
    )
    example = Example(task=bare.task, kernel=kernel, speedup=1, gpu=bare.gpu.name)
    full = dataclasses.replace(bare, ledger=["Attempt 1"], examples=[example], twin=1)
    prompter.render(full)
    prompter.render(dataclasses.replace(full, intent="repair", parent=failed))
    prompter.render(dataclasses.replace(full, intent="speed_up", parent=passed))
    prompter.render(dataclasses.replace(full, intent="merge", parent=passed, other_parent=passed))
