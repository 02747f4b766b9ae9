import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import ENVIRONMENT, LEAKY, kernel, leaky_task, module_kernel, reply_with

import kernelkiln
from kernelkiln.prompts.feedback import fenced, files, ledger_line
from kernelkiln.prompts.parse import NoCode, read_kernel_from
from kernelkiln.prompts.render import ONE_FILE_EXAMPLES, PromptContext, PromptRenderer
from kernelkiln.records import Attempt, Kernel, Prompt, Reply, Verdict
from kernelkiln.tasks.kernel_reader import read_kernel

INLINE, TRITON = (read_kernel(ONE_FILE_EXAMPLES / f"with_{name}.py") for name in ("load_inline", "triton"))
TORCH_ONLY = module_kernel("import torch\nclass ModelNew(torch.nn.Module):\n    def forward(self, x): return x\n")
PYBIND = Kernel(form="pybind", files={"kernel.cu": "__global__ void k() {}\nPYBIND11_MODULE(k, m) {}\n"})
LANGUAGES = ("cuda", "tile", "load_inline", "triton")


def parse(text, language, parent=None, finish_reason=None):
    return read_kernel_from(Reply(text=text, source="batch", finish_reason=finish_reason), parent, language)


@pytest.mark.parametrize("asked", LANGUAGES)
@pytest.mark.parametrize("written", [INLINE, TRITON, PYBIND, TORCH_ONLY, kernel()], ids=lambda own: own.digest[:4])
def test_a_reply_in_any_form_is_read_as_that_form(asked, written):
    assert parse(files(written), asked) == written


@pytest.mark.parametrize("written", [INLINE, TRITON, PYBIND], ids=lambda own: own.digest[:4])
def test_another_form_takes_nothing_from_a_native_parent(written):
    assert parse(files(written), "cuda", kernel()) == written


def test_a_kernel_knows_its_language():
    assert [own.language for own in (INLINE, TRITON, PYBIND, kernel())] == [
        "load_inline",
        "triton",
        "load_inline",
        "cuda",
    ]


@pytest.mark.parametrize("written", [INLINE, TRITON], ids=lambda own: own.language)
@pytest.mark.parametrize(
    "dress",
    [
        "{}",
        "<think>```python\nclass ModelNew: pass\n```</think>\n{}",
        "```python\n{}```\nIts core:\n```cuda\n__global__ void scale_kernel() {{}}\n```",
        "```python\n{}```\nWithout a GPU:\n```python\nclass ModelNew(torch.nn.Identity):\n    pass\n```",
        "```python\nimport torch\nclass Model: pass\n```\nbecomes\n```\n{}```",
    ],
)
def test_one_file_as_models_format_it(written, dress):
    assert parse(dress.format(written.files["model.py"]), written.language) == written


@pytest.mark.parametrize("written", [INLINE, TRITON], ids=lambda own: own.language)
def test_kernels_and_module_in_two_blocks_are_joined(written):
    first, mark, second = written.files["model.py"].partition("class ModelNew")
    assert parse(f"{fenced(first)}\nAnd then:\n{fenced(mark + second)}", written.language) == written


def test_replies_without_a_whole_file():
    with pytest.raises(NoCode, match="whole Python file"):
        parse("```cuda\n__global__ void k() {}\n```", "load_inline")
    for text in (files(INLINE)[:-30], INLINE.files["model.py"][:-20]):
        with pytest.raises(NoCode, match="cut off"):
            parse(text, "load_inline", finish_reason="length")


@given(st.text(st.sampled_from("`~ abc\\<>*\"'")), st.sampled_from([INLINE, TRITON]), st.sampled_from(LANGUAGES))
def test_a_file_that_a_prompt_shows_parses_back_unchanged(comment, written, asked):
    shown = module_kernel(f"{written.files['model.py']}# {comment};\n")
    assert parse(files(shown), asked) == shown


@pytest.mark.parametrize("written", [INLINE, TRITON], ids=lambda own: own.language)
@pytest.mark.parametrize("intent", ["propose", "repair"])
def test_prompts_ask_for_one_file_and_never_for_the_runtime(without_gpu, written, intent):
    fault = Verdict(status="compile_error", reason="expected a ;")
    parent = Attempt(id=1, task="leaky", origin="model", kernel=written, verdict=fault)
    brief = PromptContext(
        intent, LEAKY, without_gpu.inspect(LEAKY), ENVIRONMENT.gpu, parent=parent, language=written.language
    )
    prompt = PromptRenderer().render(brief)
    assert files(written) in prompt.system and prompt.language == written.language
    assert not [word for word in ("kernel.cu", "kernelkiln", "`tune", "another form") if word in str(prompt)]
    assert (files(written) in prompt.user and "expected a ;" in prompt.user) == (intent == "repair")


def test_the_triton_example_compiles(without_gpu):
    task = leaky_task("torch.nn.functional.leaky_relu(x, 0.1)", "2 * x")
    verdict = without_gpu.evaluate(task, without_gpu.inspect(task), TRITON, 60)
    assert (verdict.status, verdict.reason[:13]) == ("needs_gpu", "It builds for")


@pytest.mark.gpu
@pytest.mark.parametrize("written", [INLINE, TRITON], ids=lambda own: own.language)
def test_the_examples_pass(on_gpu, written):
    task = leaky_task("torch.nn.functional.leaky_relu(x, 0.1)", "2 * x")
    assert on_gpu.evaluate(task, on_gpu.inspect(task), written, 60).status == "passed"


def test_the_ledger_tells_of_a_reply_in_another_language():
    attempt = Attempt(id=1, task="t", origin="model", prompt=Prompt(system="", user="", language="tile"), kernel=INLINE)
    assert ledger_line(attempt).endswith("[it is in load_inline, and CUDA Tile C++ was asked for]")


def test_a_run_repairs_a_triton_reply_as_triton(machine, endpoint, leaky_file, tmp_path):
    broken = module_kernel(TRITON.files["model.py"].replace("tl.arange(0, BLOCK)", "tl.arange(0, 1000)"))
    endpoint.script(reply_with(broken), reply_with(TRITON))
    run = kernelkiln.run(leaky_file, tmp_path / "run", model="m", base_url=endpoint.url, attempts=2, language="triton")
    first, second = run.attempts
    assert (first.status, second.status, second.intent) == ("compile_error", "needs_gpu", "repair")
    assert "power of 2" in second.prompt.user and files(broken) in second.prompt.user
    assert (first.language, second.kernel) == ("triton", TRITON)
