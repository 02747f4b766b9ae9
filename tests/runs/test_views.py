import csv
import io
import json

import pytest
from samples import REAL_RUN, TRAINING_RUN
from staged_runs import WORDS, mixed_run, staged, timed, wordy_run

from kernelkiln.cli import show
from kernelkiln.records import Kernel
from kernelkiln.runs import dossier, screens
from kernelkiln.runs.reader import read_run
from kernelkiln.runs.tables import figure, share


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


@pytest.mark.parametrize("part", [None, WORDS, "1", "2"])
def test_a_models_words_stay_text_in_the_terminal(tmp_path, shown, part):
    text = shown(wordy_run(tmp_path), part)
    assert "[bold]\\x1b[2J\\u202e" in text
    for other in (text, shown(tmp_path, part, as_json=True), shown(tmp_path, part, as_csv=True)):
        assert other.replace("\n", "").isprintable()


def test_a_models_words_stay_text_in_a_spreadsheet(tmp_path, shown):
    rows = rows_of(shown(wordy_run(tmp_path), as_csv=True) + "\n") + rows_of(
        shown(tmp_path, against=tmp_path, as_csv=True)
    )
    assert rows[0]["idea"].startswith("'=HYPERLINK") and float(rows[1]["speedup"]) == pytest.approx(2.5)
    assert not [cell for row in rows for cell in row.values() if cell.startswith("=")]


def test_json_gives_a_models_words_back_whole(tmp_path, shown):
    data = json.loads(shown(wordy_run(tmp_path), as_json=True))
    assert data["attempts"][1]["idea"] == data["attempts"][1]["shapes"][0]["shape"] == data["tasks"][0]["name"] == WORDS


def test_the_overview_gives_each_winner_against_its_rivals(tmp_path, shown):
    text = shown(mixed_run(tmp_path))
    assert line_with(text, "fast", "4/6") == "fast 3 model 2.50 8.00x 4.00x 4.00x 3.20x 40% 4/6 1.00"
    assert line_with(text, "leading", "1/1").endswith("has not won yet, recorded, unconfirmed")
    assert line_with(text, "The output is wrong.") == "11 model incorrect emulated The output is wrong."
    assert "Geometric mean: 1.32x with 1x for a task without a winner, and 2.00x of the winners." in text
    assert "2: identifier … is undefined (as attempt 2)" in text


def test_a_large_run_leaves_its_rankings_to_each_task(tmp_path, shown, monkeypatch):
    monkeypatch.setattr(screens, "MAX_ATTEMPTS_LISTED", 5)
    text = shown(mixed_run(tmp_path))
    assert "interval" not in text and "4/6" in text and "Add a task's name for its ranking" in text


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
        assert row == {name: "" if value is None else str(value) for name, value in data.items() if name != "shapes"}
    flags = [(data["confirmed"], data["recorded"], data["emulated"]) for data in attempts]
    assert [flags[n - 1] for n in (3, 9, 12)] == [(True, False, False), (False, True, False), (False, False, True)]


def test_an_empty_run_has_every_view(tmp_path, shown):
    with staged(tmp_path, None):
        pass
    assert json.loads(shown(tmp_path, as_json=True))["attempts"] == rows_of(shown(tmp_path, as_csv=True)) == []
    assert "0 of 0" in shown(tmp_path) and "no tasks" in shown(tmp_path, against=tmp_path)


def test_a_task_named_by_a_number_comes_before_the_attempt(tmp_path, shown):
    with staged(tmp_path) as stage:
        stage.attempt("1", timed(1))
    assert "Lineage" in shown(tmp_path, "1")


def test_a_merge_has_a_diff_against_each_parent():
    with read_run(TRAINING_RUN) as reader:
        diffs = reader.dossier(9).diffs
    assert list(diffs) == [5, 4] and all(diff.startswith(f"--- attempt-{n}/kernel.cu") for n, diff in diffs.items())


def test_a_file_too_long_to_compare_is_named(tmp_path, shown, monkeypatch):
    monkeypatch.setattr(dossier, "MAX_DIFF_LINES", 1)
    assert shown(mixed_run(tmp_path), "3", diff=True).startswith("kernel.cu differs, and has over 1 lines")


def test_checks_say_what_was_not_done():
    with read_run(REAL_RUN) as reader:
        winner, other = ({check.name: check.state for check in reader.dossier(n).checks} for n in (14, 8))
    assert winner.items() >= {"Correct": "passed", "Confirmed": "passed", "Sanitizer": "passed"}.items()
    assert other.items() >= {"Correct": "passed", "Unconfirmed": "not done", "Sanitizer": "not done"}.items()


def test_a_kernel_that_never_ran_is_named_from_its_source(tmp_path):
    source = """template <int N> __global__ void __launch_bounds__((N + 1) * 2, 1) first(float* x) {}
    extern "C" __global__ __launch_bounds__(256)\nvoid second (int n)\n{ helper(n); }"""
    with staged(tmp_path) as stage:
        stage.attempt("t", kernel=Kernel(files={"kernel.cu": source, "model.py": ""}))
    with read_run(tmp_path) as reader:
        assert reader.dossier(1).kernel_names == ["first", "second"]


def test_rounding_hides_no_small_figure_and_no_last_failure():
    assert [figure(value) for value in (0.004, 0.1, 126.754, None)] == ["0.004", "0.10", "126.75", ""]
    assert [share(value) for value in (0, 0.001, 0.9999, 1, 1.054)] == ["0%", "<1%", "99%", "100%", "105%"]
