"""Extracts the kernel and the stated idea from a model's reply, however its Markdown is laid out."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from markdown_it import MarkdownIt

from kernelkiln.records import CUDA_FILE, LAUNCHER_FILE, NATIVE_LANGUAGES, Kernel, Language, Reply
from kernelkiln.records.kernels import language_of

MAX_IDEA_CHARACTERS = 400
NORMAL_FINISH_REASONS = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete")
REASONING_TAG = r"(?:think|thinking|reasoning)"
FILE_NAME = re.compile(r"\b(kernel\.cu|model\.py)\b")
FENCE_AFTER_PROSE = re.compile(r"(?<=[^\s`>])[ \t]*(```[\w+]+)$")
# A line of at most this many words that names a file labels a code block. A longer one is prose.
MAX_LABEL_WORDS = 5
COMMENTS = re.compile(r"//.*|/\*[\s\S]*?(?:\*/|\Z)|^[ \t]*#(?:\s.*)?$", re.MULTILINE)
QUALIFIERS = {"cuda": "__global__", "tile": "__tile_global__"}
USES_THE_RUNTIME = re.compile(r"^[ \t]*(from|import)[ \t]+kernelkiln\b(?!_)|\bKernels\(", re.MULTILINE)
BUILDS_KERNELS = re.compile(r"\bload_inline\s*\(|\bcpp_extension\b.*\bload\b|^[ \t]*@(triton\.)?jit\b", re.MULTILINE)
# A kind of block, beside CUDA_FILE and LAUNCHER_FILE.
DEFINITIONS = "the kernels of a module whose ModelNew is in another block"

# With HTML on, a tag before a fence would swallow it; with indented code on, so would four spaces.
_markdown = MarkdownIt("commonmark", {"html": False}).disable("code")


class NoCode(Exception):
    """A reply holds no whole kernel. The message goes back to the model in the next prompt."""


@dataclass(frozen=True)
class _Block:
    text: str
    file: str
    labelled: bool


def read_kernel_from(reply: Reply, parent: Kernel | None, language: Language = "cuda") -> Kernel:
    """Extracts a kernel of any form. `language` is what was asked for, and an omitted file is taken from `parent`."""
    if reply.finish_reason in ("content_filter", "refusal"):
        raise NoCode(f"The model gave no answer ({reply.finish_reason}).")
    # A reason that we do not know, such as an abort, may have cut the reply short too.
    cut_off = (reply.finish_reason or "stop").lower() not in NORMAL_FINISH_REASONS
    blocks = list(_blocks(_answer(reply.text), cut_off))
    inherited = parent.files if parent and not cut_off else {}
    if kernel := _in_one_file(blocks, may_inherit=bool(inherited) and language in NATIVE_LANGUAGES):
        return kernel
    found = _native_files(blocks, inherited, language)
    files = inherited | found
    missing = [name for name in (CUDA_FILE, LAUNCHER_FILE) if name not in files]
    if missing and cut_off:
        how = "at the token limit" if reply.finish_reason == "length" else f"({str(reply.finish_reason)[:40]})"
        raise NoCode(f"The reply was cut off {how} before its code was whole.")
    if language not in NATIVE_LANGUAGES and (missing or not found):
        raise NoCode("The reply held no fenced block with a whole Python file: its kernels and a ModelNew class.")
    if not found:
        raise NoCode(f"The reply held no fenced block with a {QUALIFIERS[language]} function or a ModelNew class.")
    if missing:
        raise NoCode(f"The reply held no {missing[0]}; both files are needed.")
    return Kernel(files=dict(sorted(files.items())))


def _in_one_file(blocks: list[_Block], may_inherit: bool) -> Kernel | None:
    """Finds a one-file kernel: a module with `load_inline`, Triton or no kernel at all, or CUDA with its bindings."""
    device_code = _blocks_for(blocks, CUDA_FILE)
    if not (launcher := _choose(_blocks_for(blocks, LAUNCHER_FILE))):
        bound = _choose([block for block in device_code if "PYBIND11_MODULE" in block.text])
        return Kernel(form="pybind", files={CUDA_FILE: bound}) if bound else None
    if USES_THE_RUNTIME.search(launcher):
        return None
    if not BUILDS_KERNELS.search(launcher):
        if definitions := _choose(_blocks_for(blocks, DEFINITIONS)):
            launcher = f"{definitions}\n\n{launcher}"
        elif device_code or may_inherit:
            return None
    return Kernel(form="module", files={LAUNCHER_FILE: launcher})


def _native_files(blocks: list[_Block], inherited: dict[str, str], language: Language) -> dict[str, str]:
    launcher, device_code = _choose(_blocks_for(blocks, LAUNCHER_FILE)), _blocks_for(blocks, CUDA_FILE)
    launched = set(re.findall(r"""["'](\w+)[<"']""", launcher or inherited.get(LAUNCHER_FILE, "")))
    wanted = [block for block in device_code if language_of(block.text) == language]
    found = {CUDA_FILE: _choose(wanted or device_code, launched), LAUNCHER_FILE: launcher}
    return {name: text for name, text in found.items() if text}


def _blocks_for(blocks: list[_Block], file: str) -> list[_Block]:
    return [block for block in blocks if block.file == file]


def read_idea(text: str) -> str:
    answer = _answer(text)
    stated = re.search(r"^[#>*_ \t]*idea[*_ \t]*:[*_\s]*(.+)", answer, re.IGNORECASE | re.MULTILINE)
    prose = (line for line in answer.partition("```")[0].splitlines() if line.strip() and not _label(line))
    idea = " ".join((stated[1] if stated else next(prose, "")).split())
    return idea if len(idea) <= MAX_IDEA_CHARACTERS else idea[: MAX_IDEA_CHARACTERS - 3] + "..."


def _answer(text: str) -> str:
    """Strips the reasoning, whose drafts are not the answer. Some servers drop its opening tag, some the closing."""
    after = re.split(rf"</{REASONING_TAG}>", text)[-1]
    return re.split(rf"^\s*<{REASONING_TAG}>", after)[0].replace("\r\n", "\n")


def _blocks(answer: str, cut_off: bool) -> Iterator[_Block]:
    if "```" not in answer and re.match(r"\s*(import|from) \w", answer):  # some models write a bare file
        answer = f"```\n{answer.lstrip()}"
    # Models sometimes open a fence at the end of a line of prose, where Markdown sees none.
    lines = answer.split("\n")
    answer = "\n".join(FENCE_AFTER_PROSE.sub(r"\n\1", line) if "```" in line else line for line in lines)
    before = ""
    for token in _markdown.parse(answer):
        if token.type == "inline":
            before = token.content.rpartition("\n")[2]
        if token.type != "fence":
            continue
        assert token.map
        is_closed = token.map[1] - token.map[0] == token.content.count("\n") + 2 and token.content.endswith("\n")
        text = textwrap.dedent(token.content)
        label = _label(token.info) or _label(text.partition("\n")[0]) or _label(before)
        before = ""
        text = re.sub(rf"\A{FILE_NAME.pattern}:?\n", "", text)
        file = _file_by_content(text)
        if file and (is_closed or not cut_off):
            yield _Block(text, file, labelled=label == file)


def _label(line: str) -> str | None:
    names = FILE_NAME.findall(line)
    return names[0] if len(names) == 1 and len(re.findall(r"\w[\w.]*", line)) <= MAX_LABEL_WORDS else None


def _file_by_content(text: str) -> str | None:
    if re.search(r"^class\s+ModelNew\b", text, re.MULTILINE):
        return LAUNCHER_FILE
    if re.search(r"^(import|from) \w", text, re.MULTILINE) and BUILDS_KERNELS.search(text):
        return DEFINITIONS
    return CUDA_FILE if any(word in COMMENTS.sub("", text) for word in QUALIFIERS.values()) else None


def _choose(blocks: list[_Block], launched: set[str] | None = None) -> str | None:
    """Picks the last of the most complete blocks: a later one corrects an earlier one, unless it is an excerpt."""

    def completeness(block: _Block) -> tuple[bool, bool, int, bool]:
        elided = re.search(r"(?m)^[ \t]*+(//|#|/\*)?[ \t]*\.\.\.|\{\s*\.\.\.\s*\}", block.text)
        defined = set(re.findall(r"\b(\w++)\s*\(", block.text))
        has_kernels = USES_THE_RUNTIME.search(block.text) or BUILDS_KERNELS.search(block.text)
        return not elided, bool(has_kernels), len(defined & (launched or set())), block.labelled

    if len(blocks) < 2:
        return blocks[0].text if blocks else None
    return max(reversed(blocks), key=completeness).text
