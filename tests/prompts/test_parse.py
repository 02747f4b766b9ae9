import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import kernel

from kernelkiln.prompts.feedback import files
from kernelkiln.prompts.parse import NoCode, read_idea, read_kernel_from
from kernelkiln.records import Kernel, Reply

KERNEL = kernel()
CUDA, PYTHON = KERNEL.files["kernel.cu"], KERNEL.files["model.py"]
BOTH = f"```cuda\n{CUDA}```\n\n```python\n{PYTHON}```\n"
DRAFT = "```cuda\n__global__ void leaky(int draft) {}\n```\n"
PARENT = Kernel(files={"kernel.cu": "old cuda", "model.py": "old python"})


def parse(text, parent=None, finish_reason=None):
    return read_kernel_from(Reply(text=text, source="batch", finish_reason=finish_reason), parent)


REPLIES = {
    "bare": BOTH,
    "prose around": f"Sure! Here it is.\n\n{BOTH}\nThis should be fast.",
    "no language": f"```\n{CUDA}```\n```\n{PYTHON}```",
    "other order": f"**model.py**\n```py\n{PYTHON}```\n### `kernel.cu`\n```cpp\n{CUDA}```",
    "name in the fence": f'```cuda title="kernel.cu"\n{CUDA}```\n```python:model.py\n{PYTHON}```',
    "name as first line": f"```\nkernel.cu\n{CUDA}```\n```\nmodel.py\n{PYTHON}```",
    "tildes": BOTH.replace("```", "~~~"),
    "crlf": BOTH.replace("\n", "\r\n"),
    "in a list": "1. The files:\n\n" + textwrap.indent(BOTH, "    "),
    "in tags": f"<answer>\n{BOTH}</answer>",
    "fence after prose": f"The kernel: ```cuda\n{CUDA}```\nAnd ```python\n{PYTHON}```",
    "last fence left open": BOTH.removesuffix("```\n"),
    "reasoning": f"<think>\nkernel.cu\n{DRAFT}</think>\n{BOTH}",
    "reasoning without its opening": f"kernel.cu\n{DRAFT}</think>{BOTH}",
    "draft first": f"At first:\n{DRAFT}But better:\n{BOTH}",
    "excerpt after": f"{BOTH}The key part:\n```cuda\n__global__ void leaky(...) {{ ... }}\n```",
    "other kernel after": f"{BOTH}One could add:\n```cuda\n__global__ void other() {{}}\n```",
    "usage after": f"{BOTH}Use it so:\n```python\nModelNew()(x)\n```\n```sh\nnvidia-smi\n```",
    "named, then unnamed": f"kernel.cu\n{BOTH}Or, slower:\n{DRAFT}",
}


@pytest.mark.parametrize("style", REPLIES)
def test_replies_as_models_write_them(style):
    assert parse(REPLIES[style], PARENT) == KERNEL


@pytest.mark.parametrize("rest", ["", "model.py is unchanged.", "model.py\n```python\n# unchanged\n```"])
def test_a_file_left_out_is_the_parents(rest):
    assert parse(f"```cuda\n{CUDA}```\n{rest}", PARENT).files == {"kernel.cu": CUDA, "model.py": "old python"}


def test_a_comment_that_mentions_the_old_kernel_is_no_file():
    text = f"```cuda\n// the same __global__ function as before\n```\n```python\n{PYTHON}```"
    assert parse(text, PARENT).files["kernel.cu"] == "old cuda"


@pytest.mark.parametrize(
    ("text", "parent", "finish_reason", "phrase"),
    [
        ("I cannot.", PARENT, None, "no fenced block"),
        (f"<think>{BOTH}", PARENT, None, "no fenced block"),
        (f"```cuda\n{CUDA}```", None, None, "no model.py"),
        (BOTH[:-30], PARENT, "length", "cut off"),
        (BOTH.removesuffix("```\n"), PARENT, "length", "cut off"),
        (BOTH, None, "content_filter", "gave no answer"),
    ],
)
def test_replies_without_a_whole_kernel(text, parent, finish_reason, phrase):
    with pytest.raises(NoCode, match=phrase):
        parse(text, parent, finish_reason)


def test_a_reply_cut_off_after_its_code_is_used():
    assert parse(BOTH + "This works bec", finish_reason="length") == KERNEL


@pytest.mark.parametrize("repeated", ["\n", " ", "a", "/* "])
def test_a_model_stuck_on_one_token_does_not_stall_the_parser(repeated):
    stuck = f"{CUDA}{repeated * 200_000};\n"
    assert parse(BOTH.replace(CUDA, stuck)).files["kernel.cu"] == stuck


@given(st.text(st.sampled_from("`~\n #<>/*.-kernl_cu")))
def test_any_text_gives_a_kernel_or_a_reason(noise):
    with pytest.raises(NoCode):
        parse(noise)
    assert len(read_idea(noise)) <= 400


@given(st.text(st.sampled_from("`~ abc\\<>*\"'")))
def test_what_a_prompt_shows_parses_back_unchanged(comment):
    shown = Kernel(files={"kernel.cu": f"{CUDA}// {comment};\n", "model.py": f"{PYTHON}# {comment};\n"})
    assert parse(files(shown)) == shown


@pytest.mark.parametrize(
    "text", ["Idea: Use warps.\n", "<think>Idea: no</think>\nWell.\n**Idea:** Use warps.\n", "Use warps.\n\nMore.\n"]
)
def test_the_idea(text):
    assert read_idea(text + BOTH) == "Use warps."
