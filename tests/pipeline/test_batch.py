import json

import pytest
from fake_endpoint import completion, response
from hypothesis import given
from hypothesis import strategies as st
from samples import kernel, reply_with

import kernelkiln
from kernelkiln import InputError, SetupError
from kernelkiln.pipeline.llm.batch import read_results
from kernelkiln.pipeline.llm.keys import Secrets
from kernelkiln.runs.views.run_summary import request_files

GOOD = reply_with(kernel())


@pytest.fixture
def folder(machine, leaky_file, tmp_path):
    return kernelkiln.run(leaky_file, tmp_path / "run", batch=True, model="m", attempts=3, width=2).folder


def requests(folder):
    return [json.loads(line) for line in (folder / "requests.jsonl").read_text().splitlines()]


def result(request, text):
    return {
        "custom_id": request["custom_id"],
        "response": {"status_code": 200, "body": completion(text)},
        "error": None,
    }


def answer(folder, *lines, notes=None):
    file = folder.parent / "results.jsonl"
    file.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))
    return kernelkiln.run([], folder, replies=file, progress=([] if notes is None else notes).append)


def test_requests_are_in_openais_format(folder):
    first, second = requests(folder)
    assert (first["method"], first["url"], first["body"]["model"]) == ("POST", "/v1/chat/completions", "m")
    assert [message["role"] for message in first["body"]["messages"]] == ["system", "user"]
    assert first["custom_id"] != second["custom_id"]


def test_results_in_part_out_of_order_and_twice(folder):
    first, second = requests(folder)
    answer(folder, result(second, GOOD))
    assert requests(folder) == [first]
    run = answer(folder, result(second, "another text"), result(first, reply_with(kernel("return ("))))
    assert [attempt.status for attempt in run.attempts] == ["compile_error", "needs_gpu", "needs_reply"]
    assert run.attempt(2).label == "model-written, imported from a batch file"
    (repair,) = requests(folder)
    assert "SyntaxError" in repair["body"]["messages"][1]["content"]
    assert answer(folder, result(repair, GOOD)).attempt(3).parent == 1
    assert not (folder / "requests.jsonl").exists()


@pytest.mark.parametrize(
    "failure",
    [
        {"response": None, "error": "too long"},
        {"response": None, "error": {"error": {"message": "too long"}}},
        {"response": {"status_code": 400, "body": {"error": {"message": "too long"}}}, "error": None},
    ],
)
def test_a_failed_request_stays_open(folder, failure):
    before, notes = requests(folder), []
    answer(folder, {"custom_id": before[0]["custom_id"], **failure}, notes=notes)
    assert requests(folder) == before
    assert "The request of attempt 1 failed, and stays open: too long" in notes


def test_a_request_that_was_too_long_is_shortened_once_however_often_that_is_imported(folder):
    first, second = requests(folder)
    answer(folder, result(first, GOOD), result(second, "No code."))
    (third,) = requests(folder)
    failure = {"custom_id": third["custom_id"], "error": {"code": "context_length_exceeded"}}
    answer(folder, failure)
    (shorter,) = requests(folder)
    assert "# Techniques" in str(third) and "# Techniques" not in str(shorter) and "Tried so far" in str(shorter)
    answer(folder, failure)
    assert requests(folder) == [shorter]
    answer(folder, failure | {"custom_id": shorter["custom_id"]})
    (shortest,) = requests(folder)
    assert "Tried so far" not in str(shortest)
    assert answer(folder, result(shortest, GOOD)).attempt(3).status == "needs_gpu"


def test_a_file_holds_one_model_and_keeps_the_limits(machine, leaky_file, tmp_path, monkeypatch):
    monkeypatch.setattr("kernelkiln.pipeline.llm.batch.MAX_LINES", 2)
    folder = kernelkiln.run(leaky_file, tmp_path / "run", batch=True, models=["a", "b"], attempts=5, width=5).folder
    files = [[json.loads(line) for line in file.read_text().splitlines()] for file in request_files(folder)]
    assert [[line["body"]["model"] for line in lines] for lines in files] == [["a", "a"], ["a"], ["b", "b"]]
    answer(folder, *(result(line, GOOD) for line in files[0] + files[1]))
    assert (request_files(folder), requests(folder)) == ([folder / "requests.jsonl"], files[2])


def test_an_answer_from_before_a_change_of_model_is_not_taken_for_the_new_ones(folder):
    old, _ = requests(folder)
    kernelkiln.run([], folder, batch=True, model="cheap", prices={"input": 1, "output": 1})
    new = requests(folder)[1]
    run = answer(folder, result(old, GOOD), result(new, GOOD))
    assert [(a.model, a.reply.cost) for a in run.attempts[:2]] == [(None, None), ("cheap", pytest.approx(18e-6))]


def test_a_key_that_a_batch_echoes_is_not_kept(folder, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-value")
    (first, second), notes = requests(folder), []
    failure = {"custom_id": second["custom_id"], "error": "Bad key sk-secret-value"}
    answer(folder, result(first, "sk-secret-value"), failure, notes=notes)
    assert "Bad key [key]" in str(notes) and b"sk-secret" not in (folder / "run.sqlite").read_bytes()


def test_a_bad_file_imports_nothing(folder):
    first, before = requests(folder)[0], kernelkiln.open_run(folder)
    for lines, phrase in [
        ([result(first, GOOD), '{"custom_id": "cut sh'], "line 2: not valid JSON"),
        ([first], "looks like the requests file"),
        ([result({"custom_id": "kiln-other-1"}, GOOD)], "answers no request of this run"),
        ([], "holds no results"),
    ]:
        with pytest.raises(InputError, match=phrase):
            answer(folder, *lines)
    assert kernelkiln.open_run(folder) == before


@given(st.lists(st.text(min_size=1), min_size=1), st.sampled_from([None, 2]), st.sampled_from(["\n", "\r\n\r\n"]))
def test_any_text_comes_through_unedited(tmp_path_factory, texts, indent, ending):
    file = tmp_path_factory.getbasetemp() / "results.jsonl"
    entries = (json.dumps(result({"custom_id": "a"}, text), indent=indent, ensure_ascii=False) for text in texts)
    file.write_bytes(ending.join(entries).encode("utf-8-sig"))
    assert [found.outcome.text for found in read_results(file, Secrets())] == texts


def test_requests_and_results_of_the_responses_api(folder):
    kernelkiln.run([], folder, batch=True, api="responses", max_tokens=9, prices={"input": 1, "output": 1})
    first, second = requests(folder)
    assert (first["url"], first["body"]["store"], first["body"]["max_output_tokens"]) == ("/v1/responses", False, 9)
    assert set(first["body"]) == {"model", "instructions", "input", "max_output_tokens", "store"}
    cut_off = response("Idea: ", "incomplete", incomplete_details={"reason": "max_output_tokens"})
    lines = [
        {"custom_id": request["custom_id"], "response": {"status_code": 200, "body": body}, "error": None}
        for request, body in ((first, response(GOOD)), (second, cut_off))
    ]
    good, bad, _ = answer(folder, *lines).attempts
    assert (good.status, good.reply.cost) == ("needs_gpu", pytest.approx(18e-6))
    assert "cut off at the token limit" in bad.reason and requests(folder)[0]["url"] == "/v1/responses"


def test_a_model_of_the_responses_api_alone_names_the_option(folder):
    error, notes = {"message": "This model is only supported in v1/responses and not in v1/chat/completions."}, []
    answer(folder, {"custom_id": requests(folder)[0]["custom_id"], "error": error}, notes=notes)
    assert "Give --api responses" in notes[1]


def test_a_result_that_the_server_gave_up_on_stays_open(folder):
    before = requests(folder)
    failed = {"status_code": 200, "body": completion(GOOD, "insufficient_system_resource")}
    answer(folder, {"custom_id": before[0]["custom_id"], "response": failed})
    assert requests(folder) == before


@pytest.mark.parametrize("name", ["requests.jsonl", "requests.part2.jsonl"])
@pytest.mark.parametrize("kind", ["notes", "empty", "results", "appended", "another run's", "link"])
def test_a_file_that_the_run_did_not_write_is_named_and_kept(folder, name, kind):
    own, first = (folder / "requests.jsonl").read_text(), requests(folder)[0]
    text = {
        "notes": "my own data\n",
        "empty": "",
        "results": json.dumps(result(first, GOOD)) + "\n",
        "appended": f"{own}my own data\n",
        "another run's": own.replace("kiln-", "kiln-0"),
        "link": own,
    }[kind]
    (file := folder / name).unlink(missing_ok=True)
    if kind == "link":
        file.symlink_to(folder.parent / "elsewhere")
    file.write_text(text)
    with pytest.raises(SetupError, match=f"{name} is in the way"):
        answer(folder, result(first, GOOD))
    assert file.read_text() == text and kernelkiln.open_run(folder).attempt(1).reply
    file.unlink()
    kernelkiln.run([], folder)
    assert len(requests(folder)) == 1


def test_a_run_removes_only_its_own_files(search, endpoint, tmp_path):
    search(batch=True, attempts=1)
    mine = [tmp_path / "run" / name for name in ("requests.part2.jsonl", "requests.part")]
    for file in mine:
        file.write_text("my own data\n")
    endpoint.script("No code.")
    assert sorted(search().folder.glob("*request*")) == sorted(mine)
    assert {file.read_text() for file in mine} == {"my own data\n"}
