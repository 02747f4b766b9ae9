import html
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import CHECKOUT
from staged_runs import mixed_run, refused, staged, timed, won

from kernelkiln.runs.storage.migrations import FORMAT
from kernelkiln.runs.storage.reader import Reader, open_leaderboard
from kernelkiln.runs.views.web import charts, html_file, views
from kernelkiln.runs.views.web.kernel_files import code_lines


def written(folder, *selection):
    with Reader(folder) as reader:
        text, omissions = html_file.run_page(reader, *selection)
    return re.findall(r'data-view="([^"]*)"', text), omissions, text


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_every_view_of_every_format_is_in_its_file_and_the_run_is_unchanged(tmp_path, number):
    file = shutil.copy(CHECKOUT / f"tests/data/format-{number}.sqlite", tmp_path / "old.sqlite")
    before, run = file.read_bytes(), open_leaderboard(file)
    keys, omissions, _ = written(file)
    assert len(keys) == len(run.tasks) + len(run.entries) + 1 and not omissions
    assert file.read_bytes() == before and list(tmp_path.iterdir()) == [file]


def test_a_large_file_keeps_the_best_and_says_what_it_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(html_file, "MAX_KERNELS", 5)
    keys, (note,), text = written(mixed_run(tmp_path))
    assert keys[5:-1] == [f"attempt-{number}" for number in (3, 7, 9, 2, 8)]
    assert "7 of 12 attempts" in note and note in html.unescape(text)
    monkeypatch.setattr(html_file, "MAX_KERNELS", 1)
    keys, (_, note), _ = written(tmp_path, "fast", 6)
    assert keys == ["task-fast", "attempt-6", "absent"] and "4 other tasks" in note
    monkeypatch.setattr(html_file, "MAX_BYTES", 0)
    assert "last 5 of 5 tasks" in written(tmp_path)[1][1]


def test_a_large_task_says_what_its_view_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(charts, "MAX_POINTS", 10)
    monkeypatch.setattr(charts, "MAX_TREE_NODES", 10)
    with staged(tmp_path) as builder, builder.store.transaction():
        for place in range(views.MAX_ROWS + 1):
            builder.attempt("t", won(2) if place == 333 else timed(9), parent=place or None)
    with Reader(tmp_path) as reader:
        task = (run := reader.leaderboard()).tasks["t"]
        text = views.task_view(reader, run, task)
    assert "first 500 of 501" in text and "10 of 501 attempts are drawn" in text and "best 10 of 501" in text
    assert {point.summary.id for point in charts.history(task).points} >= {found.id for found in task.best_first[:5]}
    assert list(charts.tree(task)) == list(range(325, 335))


def test_the_history_draws_the_best_so_far_between_baselines_and_floor(tmp_path):
    with staged(tmp_path) as builder:
        for verdict in (timed(10), refused(), timed(5000), won(2)):
            builder.attempt("t", verdict)
    chart = charts.history(open_leaderboard(tmp_path).tasks["t"])
    first, failed, slow, best = chart.points
    eager, compiled, floor = (line.y for line in chart.reference_lines)
    assert 0 < eager < compiled == first.y < best.y < floor < 100 and failed.y is None and slow.is_off_scale
    assert chart.steps == [(first.x, first.y), (best.x, first.y), (best.x, best.y), (100, best.y)]


@given(st.lists(st.floats(1e-3, 1e8), min_size=1, max_size=5))
def test_an_axis_holds_its_values_and_has_a_few_ticks(values):
    axis = charts.Axis.around(values)
    assert all(0 < axis.at(value) < 100 for value in values)
    assert 1 <= len(axis.ticks) <= charts.MAX_TICKS and all(axis.low <= tick <= axis.high for tick in axis.ticks)


PIECES = st.sampled_from(
    ["/*", "*/", '"', "'''", "\n", "\\\n", "<b>", "&lt;", "#if 0", "int x(", "\t", "é", "\f", "\ufeff"]
)


@given(st.sampled_from(["kernel.cu", "model.py"]), st.lists(PIECES).map("".join))
def test_highlighting_changes_no_character(name, text):
    lines = [html.unescape(re.sub(r"</?span[^>]*>", "", str(line))) for line in code_lines(name, text)]
    assert lines == text.removesuffix("\n").split("\n")
