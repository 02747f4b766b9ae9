import pytest
from fake_endpoint import FakeEndpoint


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("kernelkiln.pipeline.llm.retries._backoff", lambda _: 0)
    monkeypatch.setattr("kernelkiln.pipeline.scheduling.request_queue.PAUSE_SECONDS", 0)


@pytest.fixture
def other():
    """A second server."""
    with FakeEndpoint().serving() as server:
        yield server


@pytest.fixture(autouse=True)
def openai_on_loopback(monkeypatch):
    """No test reaches the real address. What would go there goes to `openai_on_loopback(url)`, or to a closed port."""

    def move_to(url):
        for module in ("providers", "endpoint", "routes"):
            monkeypatch.setattr(f"kernelkiln.pipeline.llm.{module}.OPENAI_ADDRESS", url)

    with FakeEndpoint() as closed:
        move_to(closed.url)
    return move_to
