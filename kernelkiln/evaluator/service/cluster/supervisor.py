"""Holds all that touches Ray: the connection, the nodes, handles to actors, and restarting actors that die."""

import contextlib
import logging
import signal
import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any, Generic, NamedTuple, cast

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.building.build_queue import BUILD_BYTES, SPARE_CORES
from kernelkiln.evaluator.service.cluster.actors import Actor, code_digest
from kernelkiln.evaluator.workers.calls import Api, RemoteCall, proxy
from kernelkiln.records import Task
from kernelkiln.tasks.data_files import content_of

CLOSE_SECONDS = 10
# A node's processes do not all die in the same instant.
DYING_SECONDS = 2
# A slot is given up after this many deaths in a row, with no work done between them.
MAX_DEATHS = 3
# Time for Ray to notice that a node has gone, and for a GPU's memory to come free.
RESTART_SECONDS = 5


class ActorLost(Exception):
    """The actor has died, or its node has, or it has been stopped."""


class ClusterNode(NamedTuple):
    id: str
    name: str
    gpus: int
    builds: int
    """How many builds it can run at once: 0 on a node that offers Ray no CPU, as head nodes often do."""


class ActorSlot(NamedTuple):
    node: ClusterNode
    actor_class: type[Actor]
    number: int = 0
    gpus: int = 0
    calls: int = 1
    """How many calls the actor serves at once."""

    def __str__(self) -> str:
        return f"{'A GPU' if self.gpus else 'A CPU actor'} of {self.node.name}"


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Connects to a cluster. If the program has a connection already, that is used and left open."""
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
            signal.signal(
                signal.SIGTERM, handler
            )  # Ray's handler would exit before the replies that have come are stored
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
        builds = max(1, min(cores - SPARE_CORES * gpus, memory // BUILD_BYTES)) if cores else 0
        name = f"{node['NodeManagerHostname']} (node {node['NodeID'][:6]})"
        found.append(ClusterNode(node["NodeID"], name, gpus, builds))
    return found


class ActorHandle(Generic[Api]):
    """Starts an actor. It claims no CPU, since a model's server on the cluster could hold them all for ever."""

    def __init__(self, slot: ActorSlot) -> None:
        self.slot, self.gone, self.has_worked = slot, threading.Event(), False
        self._has_answered = False
        self._data_sent, self._data_lock = set[str](), threading.Lock()
        pinned = NodeAffinitySchedulingStrategy(slot.node.id, soft=False)
        options = {"num_cpus": 0, "num_gpus": slot.gpus, "max_concurrency": slot.calls + 1}  # one for `close`
        self._actor: Any = ray.remote(slot.actor_class).options(scheduling_strategy=pinned, **options).remote()
        self.api = cast(Api, proxy(slot.actor_class, self._send))

    def _send(self, call: RemoteCall) -> Any:
        """Makes a call and waits for it. Whatever the method raises arrives as a SetupError."""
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

    def send_data(self, task: Task) -> None:
        """Sends those of a task's data files that the actor has not had."""
        with self._data_lock:
            for path, file in task.data.items():
                if file.sha256 not in self._data_sent:
                    cast(Actor, self.api).keep_data(content_of(task, path))
                    self._data_sent.add(file.sha256)

    def confirm_alive(self) -> None:
        """Raises ActorLost if what looked like a kernel's fault was the node going down."""
        time.sleep(DYING_SECONDS)
        cast(Actor, self.api).code()


def _stop_actors(handles: Collection[ActorHandle[Any]]) -> None:
    closing = [handle._actor.close.remote() for handle in handles if handle._has_answered and not handle.gone.is_set()]
    for handle in handles:
        handle.gone.set()
    if closing:
        ray.wait(closing, num_returns=len(closing), timeout=CLOSE_SECONDS)
    for handle in handles:
        ray.kill(handle._actor)


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2]


class ActorSupervisor:
    """Keeps an actor in each slot. A thread runs its `work`: ActorLost restarts it, and SetupError gives it up."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report, self._lock = report, threading.Lock()
        self._threads: dict[ActorSlot, threading.Thread] = {}
        self._handles: set[ActorHandle[Any]] = set()
        self._nodes: set[ClusterNode] = set()
        self.closed = threading.Event()

    @property
    def slots(self) -> list[ActorSlot]:
        """The slots that have an actor, or may yet get one."""
        with self._lock:
            return [slot for slot, thread in self._threads.items() if thread.is_alive()]

    def update_nodes(self, nodes: Collection[ClusterNode]) -> None:
        for node in self._nodes - set(nodes):
            self._report(f"{node.name} has left the cluster. What it was doing is done again elsewhere.")
        self._nodes = set(nodes)
        with self._lock:
            for handle in (handle for handle in self._handles if handle.slot.node not in nodes):
                handle.gone.set()

    def fill(self, slot: ActorSlot, work: Callable[[ActorHandle[Any]], None]) -> None:
        with self._lock:
            if slot not in self._threads and not self.closed.is_set():
                self._threads[slot] = threading.Thread(target=self._keep_running, args=(slot, work), daemon=True)
                self._threads[slot].start()

    def close(self) -> None:
        with self._lock:
            self.closed.set()
            handles, self._handles = self._handles, set()
        _stop_actors(handles)
        for thread in self._threads.values():
            thread.join()

    def _keep_running(self, slot: ActorSlot, work: Callable[[ActorHandle[Any]], None]) -> None:
        deaths = 0
        while handle := self._start_actor(slot):
            try:
                if handle.api.code() != code_digest():
                    raise SetupError("Its kernelkiln differs from this one. Install the same on every node.")
                work(handle)
                return
            except SetupError as error:
                return self._leave_out(slot, str(error))
            except ActorLost as lost:
                if (deaths := 1 if handle.has_worked else deaths + 1) == MAX_DEATHS:
                    return self._leave_out(slot, f"Its process died {MAX_DEATHS} times. {lost}")
            finally:
                self._stop_actor(handle)
            self.closed.wait(RESTART_SECONDS)

    def _start_actor(self, slot: ActorSlot) -> ActorHandle[Any] | None:
        with self._lock:
            if self.closed.is_set() or slot.node not in self._nodes:
                return None
            self._handles.add(handle := ActorHandle[Any](slot))
            return handle

    def _stop_actor(self, handle: ActorHandle[Any]) -> None:
        with self._lock:
            own = self._handles & {handle}
            self._handles -= own
        _stop_actors(own)

    def _leave_out(self, slot: ActorSlot, why: str) -> None:
        if not self.closed.is_set():
            self._report(f"{slot} is left out. {why}")
