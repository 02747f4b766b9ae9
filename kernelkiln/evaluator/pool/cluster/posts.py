"""All that touches Ray: the connection, the nodes, and an actor as its caller sees it."""

import contextlib
import logging
import signal
import threading
import time
import warnings
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.building.builds import BUILD_BYTES, SPARE_CORES
from kernelkiln.evaluator.pool.cluster.roles import Role

CLOSE_SECONDS = 10
# A node's processes do not all die in the same instant.
DYING_SECONDS = 2


class Lost(Exception):
    """The actor has died, or its node has, or it has been dismissed."""


class Node(NamedTuple):
    id: str
    name: str
    gpus: int
    builds: int
    """At once. None on a node that offers Ray no CPU, as head nodes often do."""


class Seat(NamedTuple):
    node: Node
    role: type[Role]
    place: int = 0
    gpus: int = 0
    calls: int = 1
    """At once."""

    def __str__(self) -> str:
        return f"{'A GPU' if self.gpus else f'The {self.role.__name__.lower()}'} of {self.node.name}"


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """A program's own connection is used, and left open."""
    if ray.is_initialized():
        yield
        return
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        ray.shutdown()
        raise SetupError(f"Could not join the Ray cluster at {address}. {error}") from None
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray's would leave before the replies that have come are stored
    # Ray has no option against printing a lost node's whole log. A release without this flag only prints more.
    vars(ray._private.worker)["_worker_logs_enabled"] = False
    try:
        yield
    finally:
        ray.shutdown()
        vars(ray._private.worker)["_worker_logs_enabled"] = True


def live_nodes() -> list[Node]:
    found = []
    for node in (node for node in ray.nodes() if node["Alive"]):  # type: ignore[no-untyped-call]
        cores, gpus, memory = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU", "memory"))
        builds = cores and max(1, min(cores - SPARE_CORES * gpus, memory // BUILD_BYTES))
        found.append(Node(node["NodeID"], f"{node['NodeManagerHostname']} (node {node['NodeID'][:6]})", gpus, builds))
    return found


class Post:
    """It claims no CPU, or a model's server that holds some on the same cluster could keep it waiting for ever."""

    def __init__(self, seat: Seat) -> None:
        self.seat, self.gone, self.has_worked = seat, threading.Event(), False
        self._has_answered = False
        pinned = NodeAffinitySchedulingStrategy(seat.node.id, soft=False)
        options = {"num_cpus": 0, "num_gpus": seat.gpus, "max_concurrency": seat.calls + 1}  # one for `close`
        self._actor: Any = ray.remote(seat.role).options(scheduling_strategy=pinned, **options).remote()

    def call(self, method: str, *arguments: object) -> Any:
        """Waits. What the method raises comes as a SetupError."""
        if self.gone.is_set():
            raise Lost
        try:
            # While one `ray.get` fetches a large answer from another node, the next to return waits holding the GIL.
            answer = getattr(self._actor, method).remote(*arguments).future().result()
        except RayTaskError as error:
            raise SetupError(str(error.cause) if isinstance(error.cause, SetupError) else _last_line(error)) from None
        except RayError as error:
            self.gone.set()
            raise Lost(_last_line(error)) from None
        self._has_answered = True
        return answer

    def outlives_the_fault(self) -> None:
        """Raises Lost if what looked like a kernel's fault was the start of the node's end."""
        time.sleep(DYING_SECONDS)
        self.call("code")


def dismiss(posts: Collection[Post]) -> None:
    closing = [post._actor.close.remote() for post in posts if post._has_answered and not post.gone.is_set()]
    for post in posts:
        post.gone.set()
    if closing:
        ray.wait(closing, num_returns=len(closing), timeout=CLOSE_SECONDS)
    for post in posts:
        ray.kill(post._actor)


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2]
