import pytest

from kernelkiln.errors import InputError
from kernelkiln.tasks.task_reader import read_task
from kernelkiln.tasks.task_writer import folder_contents, write_task, write_template

BASELINE = "class ModelNew: ...\n"


@pytest.fixture
def folder(tmp_path):
    write_template(tmp_path / "op")
    (tmp_path / "op/baselines").mkdir()
    return tmp_path / "op"


def test_baselines_and_autocast_are_read_and_written_back(folder, tmp_path):
    (folder / "task.toml").write_text('autocast = "bfloat16"')
    for name in ("Fused.PY", "flash-2.1.py", "saved.py.txt", "_draft.py", ".hidden.py", "README.md"):
        (folder / "baselines" / name).write_text(BASELINE)
    task = read_task(folder)
    assert task.autocast == "bfloat16"
    assert task.baselines == dict.fromkeys(("Fused", "flash-2.1", "saved"), BASELINE)
    write_task(tmp_path / "copy/op", folder_contents(task))
    assert read_task(tmp_path / "copy/op/task.py") == task


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("eager.py", BASELINE, "PyTorch's own baselines"),
        ("Max_Autotune.py", BASELINE, "PyTorch's own baselines"),
        ("my <b>.py", BASELINE, "cannot name a baseline"),
        ("fused.py", "def f(:\n", r"fused.py, line 1"),
        ("fused.py", "# later\n", "holds no code"),
        ("fused.cu", "", "goes in seeds/"),
    ],
)
def test_a_bad_baseline_is_refused(folder, name, text, message):
    (folder / "baselines" / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_task(folder)


def test_autocast_takes_only_half_types(folder):
    (folder / "task.toml").write_text("autocast = true")
    with pytest.raises(InputError, match="autocast: Input should be 'float16' or 'bfloat16'"):
        read_task(folder)
