"""Keeps requests in flight while the loop goes on. What comes back goes to the loop's inbox."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kernelkiln.errors import SetupError
from kernelkiln.records import Attempt, Model, Reply

if TYPE_CHECKING:
    from kernelkiln.pipeline.replies.endpoint import Endpoint


@dataclass(frozen=True)
class Delivery:
    attempt: Attempt
    model: Model
    outcome: Reply | Exception


class Courier:
    """`addresses` has each model's own, and under None the run's. `post` is called from other threads."""

    def __init__(self, addresses: Mapping[str | None, str], post: Callable[[Delivery | str], None]) -> None:
        self._addresses, self._post = addresses, post
        self._endpoints: dict[str | None, Endpoint] = {}
        self.in_flight: Counter[str | None] = Counter()

    def has_room(self, model: Model) -> bool:
        return self.in_flight[model.name] < model.concurrency

    def send(self, attempt: Attempt, model: Model) -> None:
        """Raises SetupError if the model has no endpoint."""
        endpoint = self._endpoint(model)
        self.in_flight[model.name] += 1
        # A daemon, so that a reply that takes minutes does not hold up a stop.
        threading.Thread(target=self._fetch, args=(endpoint, attempt, model), daemon=True).start()

    def receive(self, delivery: Delivery) -> None:
        self.in_flight[delivery.model.name] -= 1

    def close(self) -> None:
        for endpoint in self._endpoints.values():
            endpoint.close()

    def _endpoint(self, model: Model) -> "Endpoint":
        # Only now: the SDK is slow to import, and a GPU node judges without a key or a network.
        from kernelkiln.pipeline.replies.endpoint import endpoint_of

        if model.name not in self._endpoints:
            if model.has_own_address and model.name not in self._addresses:
                raise SetupError(f"A run does not keep the address of {model.name}. Name the run.toml that has it.")
            address = self._addresses.get(model.name if model.has_own_address else None)
            self._endpoints[model.name] = endpoint_of(model, address, self._post)
        return self._endpoints[model.name]

    def _fetch(self, endpoint: "Endpoint", attempt: Attempt, model: Model) -> None:
        assert attempt.prompt
        try:
            self._post(Delivery(attempt, model, endpoint.complete(attempt.prompt, model)))
        except Exception as error:
            self._post(Delivery(attempt, model, error))
