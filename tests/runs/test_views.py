import csv
import io
import json
import re
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import REAL_RUN, TRAINING_RUN
from staged_runs import ENVIRONMENT, WORDS, mixed_run, staged, timed, won, wordy_run

from kernelkiln import InputError
from kernelkiln.cli import show
from kernelkiln.records import Kernel
from kernelkiln.runs import attempt_detail
from kernelkiln.runs.storage.reader import Reader
from kernelkiln.runs.views import text_report
from kernelkiln.runs.views.csv_report import SCORE_COLUMNS
from kernelkiln.runs.views.formatting import figure, share
from kernelkiln.runs.views.terminal import table


@pytest.fixture
def shown(capsys):
    def shown(*arguments, **options):
        show.command(*arguments, **options)
        return capsys.readouterr().out

    return shown


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def line_with(text, *words):
    return next(" ".join(line.split()) for line in text.splitlines() if all(word in line for word in words))


@pytest.mark.parametrize("item", [None, WORDS, "1", "2"])
def test_model_output_stays_text_in_the_terminal(tmp_path, shown, item):
    text = shown(wordy_run(tmp_path), item)
    assert "[bold]\\x1b[2J\\u202e" in text
    for other in (text, shown(tmp_path, item, as_json=True), shown(tmp_path, item, as_csv=True)):
        assert other.replace("\n", "").isprintable()


def test_model_output_stays_text_in_a_spreadsheet(tmp_path, shown):
    rows = rows_of(shown(wordy_run(tmp_path), as_csv=True) + "\n") + rows_of(
        shown(tmp_path, against=tmp_path, as_csv=True)
    )
    assert rows[0]["idea"].startswith("'=HYPERLINK") and float(rows[1]["speedup"]) == pytest.approx(2.5)
    assert not [cell for row in rows for cell in row.values() if cell.startswith("=")]


def test_json_gives_model_output_back_unchanged(tmp_path, shown):
    data = json.loads(shown(wordy_run(tmp_path), as_json=True))
    assert data["attempts"][1]["idea"] == data["attempts"][1]["shapes"][0]["shape"] == data["tasks"][0]["name"] == WORDS


def test_the_overview_gives_each_winner_against_its_baselines(tmp_path, shown):
    text = shown(mixed_run(tmp_path))
    assert line_with(text, "fast", "4/6") == "fast 3 model 2.50 8.00x 4.00x 4.00x 3.20x 40% 4/6 1.00"
    assert line_with(text, "leading", "1/1").endswith("has not won yet, recorded, unconfirmed")
    assert line_with(text, "The output is wrong.") == "11 model incorrect emulated The output is wrong."
    assert "Geometric mean: 1.32x with 1x for a task without a winner, and 2.00x of the winners." in text
    assert "2: identifier … is undefined (as attempt 2)" in text


def test_a_large_run_leaves_its_rankings_to_each_task(tmp_path, shown, monkeypatch):
    monkeypatch.setattr(text_report, "MAX_ATTEMPTS_LISTED", 5)
    text = shown(mixed_run(tmp_path))
    assert "interval" not in text and "4/6" in text and "Add a task's name for its ranking" in text
    assert line_with(text, "broken").endswith("cannot be used task.py has no Model.")


@pytest.mark.parametrize("columns", [40, 80, 120])
def test_a_narrow_terminal_loses_no_figure_and_no_mark(tmp_path, shown, monkeypatch, columns):
    def figures_and_marks(text):
        return sorted(re.findall(r"\d+\.\d+|recorded|unconfirmed|emulated", text))

    for item in (None, "leading", "fast"):
        piped = shown(tmp_path if item else mixed_run(tmp_path), item)
        with monkeypatch.context() as patch:
            patch.setenv("COLUMNS", str(columns))
            patch.setattr(sys.stdout, "isatty", lambda: True)
            assert figures_and_marks(shown(tmp_path, item)) == figures_and_marks(piped)


@given(st.lists(st.lists(st.text("ab \n\x1b", max_size=7), min_size=9, max_size=9), min_size=1), st.integers(30, 99))
def test_a_table_fits_its_terminal(cells, columns):
    rows = [dict(zip("cdefghijk", row, strict=True)) | {"idea": "word " * 50} for row in cells]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", str(columns))
        patch.setattr(sys, "stdout", SimpleNamespace(isatty=lambda: True))
        text = table(rows, "idea")
    assert max(map(len, text.split("\n"))) <= columns and text.count("…") == len(rows)
    assert text.count("a") == sum(cell.count("a") for row in cells for cell in row)


def test_a_faster_kernel_that_has_not_won_is_called_a_challenger(tmp_path, shown):
    with staged(tmp_path) as builder:
        for verdict in (won(5), timed(4.98), timed(2), timed(9)):
            builder.attempt("t", verdict)
    text = shown(tmp_path)
    assert "Attempt 3 challenges it at 5.00x, unconfirmed." in text and line_with(text, "4/4").endswith("challenged")
    assert line_with(text, "challenger").startswith("3 3 model challenger 2.00")
    assert json.loads(shown(tmp_path, as_json=True))["tasks"][0]["challengers"] == [3]


def test_the_summary_says_what_a_leader_lacks_and_when_pytorch_is_faster(tmp_path, shown):
    with staged(tmp_path) as builder:
        builder.attempt("confirmed", timed(4, confirmed_in=1))
        builder.attempt("slow", won(40))
    text = shown(tmp_path)
    assert "unconfirmed" not in text and "leads at 2.50x, not yet verified" in text
    assert line_with(text, "wins at 0.25x").endswith("PyTorch is faster.")


def test_a_loss_in_wall_time_is_shown_at_its_shape(shown):
    shapes = json.loads(shown(REAL_RUN, "14", as_json=True))["shapes"]
    text = shown(REAL_RUN, "14")
    assert any(shape["loses_in_wall_time"] for shape in shapes)
    for shape in shapes:
        words = f"{shape['wall_us']:.2f} (PyTorch {shape['baseline_wall_us']:.2f})"
        assert (words in text) == shape["loses_in_wall_time"]


def test_verdicts_of_another_environment_are_said_to_wait(tmp_path, shown):
    assert "another GPU" not in shown(mixed_run(tmp_path))
    with staged(tmp_path, ENVIRONMENT.model_copy(update={"torch": "3"})):
        assert "judged on another GPU or with other versions" in shown(tmp_path)


def test_a_damaged_database_page_gives_a_message_and_no_other_fault_is_hidden(tmp_path, shown):
    whole, messages = (mixed_run(tmp_path) / "run.sqlite").read_bytes(), set()
    with pytest.raises(KeyError), Reader(tmp_path):
        raise KeyError
    for end in range(8192, len(whole) + 1, 4096):
        (tmp_path / "run.sqlite").write_bytes(whole[: end - 2048] + bytes(2048) + whole[end:])
        for item in (None, "fast", "3"):
            try:
                shown(tmp_path, item)
            except InputError as error:
                messages.add(str(error))
    assert any("integrity check" in message for message in messages)


def test_a_tasks_tree(shown):
    lines = shown(TRAINING_RUN, "softmax").partition("Lineage\n")[2].splitlines()
    assert [line[2:11].rstrip() for line in lines[7:14]] == ["3", "└ 5", "  ├ 8", "  │ └ 11", "  └ 9", "    └ 12", "4"]
    assert "merge     5+4" in lines[11]


def test_json_and_csv_carry_the_same_facts(tmp_path, shown):
    attempts = json.loads(shown(mixed_run(tmp_path), as_json=True))["attempts"]
    for data, row in zip(attempts, rows_of(shown(tmp_path, as_csv=True)), strict=True):
        assert json.loads(shown(tmp_path, str(data["id"]), as_json=True)).items() >= data.items()
        data["low_us"], data["high_us"] = data.pop("interval_us") or (None, None)
        data["marks"] = "; ".join(data["marks"])
        score = data.pop("kernelbench") or {}
        data |= {f"kernelbench_{column}": score.get(column) for column in SCORE_COLUMNS}
        assert row == {name: "" if value is None else str(value) for name, value in data.items() if name != "shapes"}
    flags = [(data["confirmed"], data["recorded"], data["emulated"]) for data in attempts]
    assert [flags[n - 1] for n in (3, 9, 12)] == [(True, False, False), (False, True, False), (False, False, True)]


def test_an_empty_run_has_every_view(tmp_path, shown):
    with staged(tmp_path, None):
        pass
    assert json.loads(shown(tmp_path, as_json=True))["attempts"] == rows_of(shown(tmp_path, as_csv=True)) == []
    assert "0 of 0" in shown(tmp_path) and "no tasks" in shown(tmp_path, against=tmp_path)


def test_a_task_named_by_a_number_comes_before_the_attempt(tmp_path, shown):
    with staged(tmp_path) as builder:
        builder.attempt("1", timed(1))
    assert "Lineage" in shown(tmp_path, "1") and shown(tmp_path, "#1").startswith("Attempt 1 of 1")


def test_a_merge_has_a_diff_against_each_parent():
    with Reader(TRAINING_RUN) as reader:
        diffs = reader.attempt_detail(9).diffs
    assert list(diffs) == [5, 4] and all(diff.startswith(f"--- attempt-{n}/kernel.cu") for n, diff in diffs.items())


def test_a_file_too_long_to_compare_is_named(tmp_path, shown, monkeypatch):
    monkeypatch.setattr(attempt_detail, "MAX_DIFF_LINES", 1)
    assert shown(mixed_run(tmp_path), "3", diff=True).startswith("kernel.cu differs, and has over 1 lines")


def test_checks_say_what_was_not_done():
    with Reader(REAL_RUN) as reader:
        winner, other = ({check.name: check.state for check in reader.attempt_detail(n).checks} for n in (14, 8))
    assert winner.items() >= {"Correct": "passed", "Confirmed": "passed", "Sanitizer": "passed"}.items()
    assert other.items() >= {"Correct": "passed", "Unconfirmed": "not done", "Not sanitized": "not done"}.items()


def test_a_kernel_that_never_ran_is_named_from_its_source(tmp_path):
    source = """template <int N> __global__ void __launch_bounds__((N + 1) * 2, 1) first(float* x) {}
    extern "C" __global__ __launch_bounds__(256)\nvoid second (int n)\n{ helper(n); }"""
    with staged(tmp_path) as builder:
        builder.attempt("t", kernel=Kernel(files={"kernel.cu": source, "model.py": ""}))
    with Reader(tmp_path) as reader:
        assert reader.attempt_detail(1).kernel_names == ["first", "second"]


def test_rounding_hides_no_small_figure_and_no_last_failure():
    assert [figure(value) for value in (0.004, 0.1, 126.754, None)] == ["0.004", "0.10", "126.75", ""]
    assert [share(value) for value in (0, 0.001, 0.9999, 1, 1.054)] == ["0%", "<1%", "99%", "100%", "105%"]
