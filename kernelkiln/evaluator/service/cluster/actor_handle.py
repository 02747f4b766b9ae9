"""All that touches Ray: the connection, the nodes, and an actor as its caller sees it."""

import contextlib
import logging
import signal
import threading
import time
import warnings
from collections.abc import Collection, Iterator
from typing import Any, Generic, NamedTuple, cast

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.building.build_queue import BUILD_BYTES, SPARE_CORES
from kernelkiln.evaluator.service.cluster.actors import Actor
from kernelkiln.evaluator.workers.calls import Api, RemoteCall, proxy

CLOSE_SECONDS = 10
# A node's processes do not all die in the same instant.
DYING_SECONDS = 2


class ActorLost(Exception):
    """The actor has died, or its node has, or it has been dismissed."""


class ClusterNode(NamedTuple):
    id: str
    name: str
    gpus: int
    builds: int
    """At once. None on a node that offers Ray no CPU, as head nodes often do."""


class ActorSlot(NamedTuple):
    node: ClusterNode
    role: type[Actor]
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


def live_nodes() -> list[ClusterNode]:
    found = []
    for node in (node for node in ray.nodes() if node["Alive"]):  # type: ignore[no-untyped-call]
        cores, gpus, memory = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU", "memory"))
        builds = cores and max(1, min(cores - SPARE_CORES * gpus, memory // BUILD_BYTES))
        found.append(
            ClusterNode(node["NodeID"], f"{node['NodeManagerHostname']} (node {node['NodeID'][:6]})", gpus, builds)
        )
    return found


class ActorHandle(Generic[Api]):
    """It claims no CPU, or a model's server that holds some on the same cluster could keep it waiting for ever."""

    def __init__(self, seat: ActorSlot) -> None:
        self.seat, self.gone, self.has_worked = seat, threading.Event(), False
        self._has_answered = False
        pinned = NodeAffinitySchedulingStrategy(seat.node.id, soft=False)
        options = {"num_cpus": 0, "num_gpus": seat.gpus, "max_concurrency": seat.calls + 1}  # one for `close`
        self._actor: Any = ray.remote(seat.role).options(scheduling_strategy=pinned, **options).remote()
        self.api = cast(Api, proxy(seat.role, self._send))

    def _send(self, call: RemoteCall) -> Any:
        """Waits. What the method raises comes as a SetupError."""
        if self.gone.is_set():
            raise ActorLost
        try:
            # While one `ray.get` fetches a large answer from another node, the next to return waits holding the GIL.
            answer = getattr(self._actor, call.method).remote(*call.args, **call.kwargs).future().result()
        except RayTaskError as error:
            raise SetupError(str(error.cause) if isinstance(error.cause, SetupError) else _last_line(error)) from None
        except RayError as error:
            self.gone.set()
            raise ActorLost(_last_line(error)) from None
        self._has_answered = True
        return answer

    def outlives_the_fault(self) -> None:
        """Raises Lost if what looked like a kernel's fault was the start of the node's end."""
        time.sleep(DYING_SECONDS)
        cast(Actor, self.api).code()


def dismiss(posts: Collection[ActorHandle[Any]]) -> None:
    closing = [post._actor.close.remote() for post in posts if post._has_answered and not post.gone.is_set()]
    for post in posts:
        post.gone.set()
    if closing:
        ray.wait(closing, num_returns=len(closing), timeout=CLOSE_SECONDS)
    for post in posts:
        ray.kill(post._actor)


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2]
