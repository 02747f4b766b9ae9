"""Runs each model request in a thread of its own, and posts the result to the search loop's inbox."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from kernelkiln.pipeline.llm.command import Command
from kernelkiln.pipeline.llm.endpoint import Endpoint
from kernelkiln.pipeline.llm.routes import ModelRoutes
from kernelkiln.prompts.render import BYTES_PER_TOKEN
from kernelkiln.records import Attempt, Model, Reply


@dataclass(frozen=True)
class RequestResult:
    attempt: Attempt
    model: Model
    outcome: Reply | Exception


class RequestThreads:
    """Tracks the requests in flight, and opens one client a model. `post` is called from the requests' threads."""

    def __init__(self, routes: ModelRoutes, post: Callable[[RequestResult | str], None]) -> None:
        self._routes, self._post = routes, post
        self._clients: dict[str | None, Endpoint | Command] = {}
        self._closed = threading.Event()
        self._characters: dict[str, dict[int, int]] = defaultdict(dict)
        """The characters received so far, by task and attempt. Other threads change values, and never keys."""
        self.in_flight: Counter[str | None] = Counter()

    def has_room(self, model: Model) -> bool:
        return self.in_flight[model.name] < model.concurrency

    def streamed_tokens(self, task: str) -> int:
        return sum(self._characters[task].values()) // BYTES_PER_TOKEN

    def send(self, attempt: Attempt, model: Model, pause_seconds: float = 0) -> None:
        """Starts an attempt's request. Raises SetupError if the model has no endpoint or command."""
        if model.name not in self._clients:  # opened late, since a GPU node judges without a key or a network
            self._clients[model.name] = self._routes.open(model, self._post)
        self.in_flight[model.name] += 1
        self._characters[attempt.task][attempt.id] = 0
        # A daemon, so that a reply that takes minutes does not hold up a stop.
        threading.Thread(target=self._fetch, args=(attempt, model, pause_seconds), daemon=True).start()

    def receive(self, delivery: RequestResult) -> None:
        self.in_flight[delivery.model.name] -= 1
        del self._characters[delivery.attempt.task][delivery.attempt.id]

    def close(self) -> None:
        self._closed.set()
        for client in self._clients.values():
            client.close()

    def _fetch(self, attempt: Attempt, model: Model, pause_seconds: float) -> None:
        def on_progress(characters: int) -> None:
            self._characters[attempt.task][attempt.id] = characters

        assert attempt.prompt
        if self._closed.wait(pause_seconds):
            return
        try:
            client = self._clients[model.name]
            effective = self._routes.with_extra_body(model) if isinstance(client, Endpoint) else model
            self._post(RequestResult(attempt, model, client.complete(attempt.prompt, effective, on_progress)))
        except Exception as error:
            self._post(RequestResult(attempt, model, error))
