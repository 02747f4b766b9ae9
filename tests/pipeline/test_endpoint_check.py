import pytest
from fake_endpoint import Answer

from kernelkiln.pipeline.llm.endpoint_check import check_endpoint


@pytest.mark.parametrize(("listed", "name"), [("a", "a"), ("models/a", "a"), ("a:latest", "a"), ("x/a", "x/a:nitro")])
def test_a_listed_model_needs_no_request(endpoint, listed, name):
    endpoint.models = Answer({"data": [{"id": listed}]})
    assert check_endpoint(name, endpoint.url).state == "ok" and not endpoint.requests


@pytest.mark.parametrize("models", [Answer("", 404), Answer("", 401), Answer({"data": [{"id": "another"}]})])
def test_a_model_that_no_list_shows_is_tried_with_a_few_tokens(endpoint, models):
    endpoint.models = models
    endpoint.script("Yes.", Answer({"error": "Bad key"}, 401))
    assert [check_endpoint("a", endpoint.url).state for _ in range(2)] == ["ok", "broken"]
    assert [request["max_tokens"] for request in endpoint.requests] == [16, 16]


def test_a_misspelt_model_gets_a_suggestion(endpoint):
    check = check_endpoint("scriptd", endpoint.url)
    assert (check.state, check.remedy) == ("broken", "Did you mean scripted?")


@pytest.mark.parametrize(
    ("models", "state"), [(Answer("", 404), "absent"), (Answer("", 401), "broken"), (Answer("<html>"), "broken")]
)
def test_without_a_model_nothing_is_paid_for(endpoint, models, state):
    endpoint.models = models
    assert check_endpoint(None, endpoint.url).state == state and not endpoint.requests


def test_no_endpoint_and_a_bad_address():
    assert [check_endpoint(None, url).state for url in (None, "127.0.0.1:1")] == ["absent", "broken"]
