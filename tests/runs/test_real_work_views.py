"""The views show peak memory, and tasks with many tensors, neighbour files and baselines of their own."""

import csv
import io
import json
import zipfile

import pytest
from samples import CHECKOUT, LEAKY_SOURCE
from scripted_pool import real
from staged_runs import ENVIRONMENT, SANITIZED, WORDS, staged, with_peaks

from kernelkiln.cli import show
from kernelkiln.records import Argument, Settings, Task, TaskFacts, TensorFacts
from kernelkiln.runs.storage.reader import Reader
from kernelkiln.runs.views.formatting import memory, shape_rows
from kernelkiln.runs.views.web import views
from kernelkiln.runs.views.web.kernel_files import downloads, reproduction
from kernelkiln.tasks.task_reader import read_task

BASELINES = [("eager", 20, 100), ("compile", 12, 400), ("max-autotune", 11, 400), ("floor", 10, 90), (WORDS, 30, 500)]
TASK = Task(
    name="step",
    source=f"import helpers.ops\n{LEAKY_SOURCE}",
    files={"helpers/ops.py": "SLOPE = 0.1  # <b>\n"},
    baselines={"floor": "class ModelNew(Model):\n    pass\n"},
    training=True,
    autocast="bfloat16",
)


def write_run(folder):
    """A run that prefers memory: a winner of 25 µs and 48 MiB, and a faster kernel that needs 2 GiB."""
    tensors = (TensorFacts(shape=(n,), strides=(1,), dtype="float32", size_bytes=4 * n) for n in range(1, 601))
    inputs = [Argument(name=f"params[{place}]", tensor=tensor) for place, tensor in enumerate(tensors)]
    changed = {
        "inputs": (*inputs, Argument(name="lr", literal="0.1")),
        "outputs": (),
        "writes": {leaf.name: leaf.tensor for leaf in inputs},
    }
    with staged(folder) as builder:
        builder.store.set_settings(Settings(prefer="memory"))
        builder.store.put_task(
            TASK, TaskFacts(shapes={"default": real().facts.shapes["large"].model_copy(update=changed)})
        )
        left_out = {"environment": ENVIRONMENT, "notes": (f"The baseline wrong is left out. {WORDS}",)}
        builder.store.add_baselines("step", real().baselines.model_copy(update=left_out))
        builder.attempt("step", with_peaks((25, 48), (25, 3), baselines=BASELINES, confirmed_in=1, sanitizer=SANITIZED))
        builder.attempt("step", with_peaks((5, 2048), (5, 3), baselines=BASELINES))
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("run"))


@pytest.fixture
def shown(capsys, run):
    return lambda *item, folder=run, **options: show.command(folder, *item, **options) or capsys.readouterr().out


@pytest.mark.parametrize(
    ("size", "text"),
    [(0, "0 B"), (1023, "1023 B"), (1536, "1.5 KiB"), (2**20 - 1, "1024 KiB"), (81 * 2**29, "40.5 GiB")],
)
def test_sizes_are_in_binary_units(size, text):
    assert memory(size) == text


def test_text_sets_the_peak_beside_pytorchs(shown):
    assert "wins at 0.40x PyTorch, with a peak of 48 MiB against PyTorch's 90 MiB" in shown()
    assert "ranks kernels by peak memory. Peaks within 5% or 1 MiB tie" in shown()
    line = "Peak memory: 2 GiB, against eager 100 MiB, compile 400 MiB, max-autotune 400 MiB, floor.py 90 MiB, "
    assert line in shown("2") and shown("2").replace("\n", "").isprintable()


def test_json_and_csv_hold_the_bytes_and_older_verdicts_hold_none(shown, run):
    first, _ = json.loads(shown(as_json=True))["attempts"]
    assert (first["peak_bytes"], first["baseline_peak_bytes"]) == (48 * 2**20, 90 * 2**20)
    assert (first["shapes"][1]["peak_bytes"], first["shapes"][1]["baselines_peak_bytes"][WORDS]) == (
        3 * 2**20,
        500 * 2**20,
    )
    assert first["speedup_over_compile"] == pytest.approx(11 / 25)  # the task's own baseline is not torch.compile
    assert next(csv.DictReader(io.StringIO(shown(as_csv=True))))["peak_bytes"] == str(48 * 2**20)
    assert next(csv.DictReader(io.StringIO(shown(as_csv=True, against=run))))["b_peak_bytes"] == str(48 * 2**20)
    old = CHECKOUT / "tests/data/format-8.sqlite"
    assert json.loads(shown("3", folder=old, as_json=True))["verdict"]["peak_bytes"] is None
    assert "Peak memory:" not in shown("3", folder=old) and "MiB" not in shown(folder=old)


def test_a_baselines_name_takes_no_other_column_and_a_shape_may_lack_it():
    verdict = with_peaks((25, 48), baselines=BASELINES)
    first, second = shape_rows(verdict.model_copy(update={"results": verdict.results + with_peaks((9, 1)).results}))
    assert list(first) == list(second)
    assert (first["floor µs"], first["floor.py µs"], second["floor.py µs"]) == ("1.00", "10.00", "")


def test_a_task_is_described_in_a_few_lines(shown):
    described = shown("step").partition("The task\n")[2].partition("\n\n")[0]
    lines = dict(line.strip().split(": ", 1) for line in described.splitlines())
    assert lines.pop("Note").startswith("The baseline wrong is left out.")
    assert lines == {
        "Runs": "training mode, autocast to bfloat16",
        "Takes": "params: 600 float32 tensors, 704 KiB; lr = 0.1",
        "Returns": "nothing",
        "Writes in place": "params",
        "Imports": "helpers/ops.py",
        "Own baselines": "floor",
    }


def test_the_page_shows_all_that_as_text(run):
    with Reader(run) as reader:
        board = reader.leaderboard()
        overview, task = views.overview(reader, board), views.task_view(reader, board, board.tasks["step"])
        kernel = views.kernel_view(reader.attempt_detail(1))
    for view in (overview, task, kernel):
        assert "48 MiB" in view and "90 MiB" in view and "<script" not in view and "<img" not in view
    for words in (
        "Max-autotune",
        ">floor.py<",
        ">helpers/ops.py<",
        ">baselines/floor.py<",
        "# &lt;b&gt;",
        "autocast to",
    ):
        assert words in task


def test_a_task_of_several_files_is_downloaded_whole(run, tmp_path):
    with Reader(run) as reader:
        detail = reader.attempt_detail(1)
    (archive,) = (file for file in downloads(detail) if file.name == "task.zip")
    zipfile.ZipFile(io.BytesIO(archive.content)).extractall(tmp_path)
    assert read_task(tmp_path / reproduction(detail).command.split()[2]) == TASK.model_copy(update={"name": "task"})
