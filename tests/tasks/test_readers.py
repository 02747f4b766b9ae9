import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import LEAKY_CUDA, LEAKY_SOURCE, kernel, write_kernel

from kernelkiln import InputError
from kernelkiln.tasks.finder import find_tasks
from kernelkiln.tasks.kernel_reader import read_kernel, read_pairs
from kernelkiln.tasks.sizing import with_sizes
from kernelkiln.tasks.task_reader import read_task
from kernelkiln.tasks.text import json_values, read_code, read_text


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my täsk").mkdir()
    (tmp_path / "my täsk/task.py").write_text(LEAKY_SOURCE)
    return tmp_path / "my täsk"


def test_a_folder_that_is_no_task_does_not_hide_a_builtin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "softmax").mkdir()
    assert read_task("softmax").description


def test_a_folder_by_any_of_its_names(folder):
    (folder / "task.toml").write_text("[shapes.wide]\nsizes = { cols = 999 }\nweight = 2\n")
    task = read_task(folder)
    assert (task.name, task.shapes[0].sizes, task.shapes[0].weight) == ("my täsk", {"cols": 999}, 2)
    assert read_task(folder / "task.py") == read_task(folder / "task.toml") == task
    assert find_tasks(folder.parent) == [folder]


@pytest.mark.parametrize(
    ("toml", "phrase"),
    [
        ('descripton = "x"', "unknown key descripton. Did you mean description?"),
        ("[shapes.a]\nsizes = { row = 1 }", "sets row, which task.py does not define. Did you mean rows?"),
        ("[shapes.a]\nrows = 1", "unknown key shapes.a.rows. Choose from: literals, sizes, weight"),
        ("[shapes.a]\nsizes = { rows = 1.5 }", "shapes.a.sizes.rows: Input should be a valid integer"),
        ("[shapes.a]\nweight = 0", "nothing would be timed"),
        ('[domains]\nx = "plus"', "domains.x: Input should be 'real'"),
        ("a = \n", "line 1"),
        ("[shapes.a]\ntf32 = true", "unknown key shapes.a.tf32. It goes at the top of the file"),
        ("\ntf32 = True\n", "is not valid TOML: Invalid value (at line 2, column 8)"),
        ('dtype = "half"', "dtype: Input should be 'float16'"),
        ("".join(f"[shapes.s{number}]\n" for number in range(300)), "the limit is 256"),
    ],
)
def test_a_mistake_in_task_toml_is_named(folder, toml, phrase):
    (folder / "task.toml").write_text(toml)
    with pytest.raises(InputError, match="my täsk") as caught:
        read_task(folder)
    assert phrase in str(caught.value)


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"x = (\n", "line 1"),
        (b"class ModelNew: pass", "looks like a kernel"),
        (b"\n# caf\xe9\n", "line 2: this is not UTF-8"),
        (b"x = 1\n```\n", "line 2: this Markdown fence opens no code"),
        (b"#" * (2**20 + 1), "limit of 1 MB"),
    ],
    ids=["syntax", "kernel", "encoding", "fence", "size"],
)
def test_a_file_that_is_no_task(leaky_file, content, phrase):
    leaky_file.write_bytes(content)
    with pytest.raises(InputError, match=phrase):
        read_task(leaky_file)


@given(
    st.lists(st.text(st.characters(exclude_categories=["C"]))),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_text_reads_the_same_however_it_was_saved(tmp_path_factory, lines, encoding, ending):
    file = tmp_path_factory.getbasetemp() / "saved"
    file.write_bytes(ending.join(lines).encode(encoding))
    assert read_text(file) == "\n".join(lines)


def test_derived_sizes_follow_an_override():
    names = {}
    exec(compile(with_sizes("a, b = 1, 2\nc: int = 3\nshape = (a, b * c)", {"b": 5, "c": 7}), "", "exec"), names)
    assert names["shape"] == (1, 35)


def test_a_size_of_several_numbers_keeps_its_type():
    names = {}
    exec(compile(with_sizes("a = [1, 2]\nb = (3,)\nc = a + [0]", {"a": (5, 6), "b": (7,)}), "", "exec"), names)
    assert (names["b"], names["c"]) == ((7,), [5, 6, 0])


@given(
    st.sampled_from(["", "\n\n", "Here is the code:\n\n", "```sh\nls\n```\n"]),
    st.sampled_from(["```", "```python", "````c++ ", "~~~ cuda"]),
    st.sampled_from(["", "```", "```\n\nIt is fast.\n"]),
)
def test_pasted_code_loses_its_fence_and_keeps_its_line_numbers(tmp_path_factory, before, opening, after):
    file = tmp_path_factory.getbasetemp() / "pasted"
    closing = re.match("[`~]+", opening)[0]
    file.write_text(f"{before}{opening}\n{LEAKY_SOURCE}{after.replace('```', closing)}")
    code = read_code(file)
    assert code.strip() == LEAKY_SOURCE.strip()
    assert code.split("\n").index("import torch") == before.count("\n") + 1


@pytest.mark.parametrize("text", ['"""Use it so:\n```\nf()\n```\n"""\nx = 1\n', "/*\n```\nf()\n```\n*/\nint x;\n"])
def test_a_fence_in_a_comment_stays(tmp_path, text):
    (tmp_path / "code").write_text(text)
    assert read_code(tmp_path / "code") == text


def test_valid_utf8_is_read_as_such_whatever_it_declares(leaky_file):
    leaky_file.write_text(f"# coding: latin-1\n# 任务\n{LEAKY_SOURCE}", encoding="utf-8")
    assert "# 任务" in read_task(leaky_file).source


def test_a_folder_search_finds_a_task_saved_as_utf16(folder):
    (folder / "task.py").unlink()
    (folder / "wide.py").write_text(LEAKY_SOURCE, encoding="utf-16")
    assert [read_task(path).source for path in find_tasks(folder.parent)] == [LEAKY_SOURCE]


def test_a_kernel_and_a_task_as_people_save_them(tmp_path, leaky_file):
    folder = write_kernel(tmp_path / "mon noyau é", kernel())
    (folder / "kernel.cu").write_bytes(f"```cuda\n// 核\n{LEAKY_CUDA}```\n".replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_kernel(folder).files["kernel.cu"] == f"\n// 核\n{LEAKY_CUDA}"
    leaky_file.write_bytes(f"# coding: gbk\n# 任务\n{LEAKY_SOURCE}".encode("gbk"))
    assert "# 任务" in read_task(leaky_file).source


def test_a_kernel_is_a_folder_of_two_files(tmp_path):
    folder = write_kernel(tmp_path / "k", kernel())
    assert read_kernel(folder) == read_kernel(folder / "kernel.cu") == kernel()


def test_one_file_is_a_kernel_in_an_existing_form(tmp_path):
    for name, text in (("a.py", "ModelNew = 1"), ("b.cu", "PYBIND11_MODULE(x, m) {}"), ("c.cu", LEAKY_CUDA), ("d", "")):
        (tmp_path / name).write_text(text)
    assert [read_kernel(tmp_path / name).form for name in ("a.py", "b.cu")] == ["module", "pybind"]
    for name in ("c.cu", "d", "."):
        with pytest.raises(InputError, match="is not a kernel"):
            read_kernel(tmp_path / name)


def test_a_task_sets_its_ranges_precision_tolerance_and_mode(tmp_path):
    (tmp_path / "task.py").write_text(LEAKY_SOURCE)
    toml = tmp_path / "task.toml"
    toml.write_text("tf32 = true\ntraining = true\ntolerance = {rtol = 1e-3}\n[ranges]\nrows = {min = 1, max = 9}")
    task = read_task(tmp_path)
    assert (task.tf32, task.training, task.tolerance.rtol, task.ranges["rows"].max) == (True, True, 1e-3, 9)
    for text, phrase in {
        "[ranges]\nrow = {min = 1, max = 9}": "Did you mean rows",
        "[ranges]\nrows = {min = 9, max = 1}": "ranges.rows: min is above max",
        "[ranges]\nrows = {min = 1, max = 8, multiple_of = 4}": "multiples of 4",
        "tolerance = {rtol = 0}": "tolerance.rtol",
        "tf32 = 'no'": "tf32",
    }.items():
        toml.write_text(text)
        with pytest.raises(InputError, match=phrase):
            read_task(tmp_path)


def test_a_list_in_several_fenced_blocks_loses_no_entry(tmp_path):
    (file := tmp_path / "list").write_text("```tsv\na\tb\n```\n\n```\nc\td\ne\tf\n```\n")
    assert [task.name for task, _ in read_pairs(file)] == ["a", "c", "e"]
    assert list(json_values('```json\n{"a": "```"}\n```\n```\n2\n3\n```', file)) == [(2, {"a": "```"}), (5, 2), (6, 3)]


def test_pairs(tmp_path, leaky_file):
    file = tmp_path / "pairs.tsv"
    file.write_text('task\tkernel\n# note\n\nleaky.py\t"my kernel"\t\nhuber\t\tk\n')
    assert [tuple(map(str, pair)) for pair in read_pairs(file)] == [(str(leaky_file), "my kernel"), ("huber", "k")]
    file.write_text("Kernel\tTask\nk\thuber\n")
    assert [tuple(map(str, pair)) for pair in read_pairs(file)] == [("huber", "k")]
    file.write_text("a\tb\nhuber k\n")
    with pytest.raises(InputError, match="line 2: expected TASK<tab>KERNEL, found 'huber k'"):
        read_pairs(file)
