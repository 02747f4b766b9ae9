"""Keeps an actor in each seat of the cluster, as nodes join and actors die."""

import threading
from collections.abc import Callable, Collection
from typing import Any

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.service.cluster.actor_handle import ActorHandle, ActorLost, ActorSlot, ClusterNode, dismiss
from kernelkiln.evaluator.service.cluster.actors import code_digest

# Deaths in a row, with no work done between them.
LIVES = 3
# Time for Ray to notice that a node has gone, and for a GPU's memory to come free.
REHIRE_SECONDS = 5


class ActorSupervisor:
    """Each seat has a thread, which does the seat's `work` until that raises Lost, or SetupError to give it up."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell, self._lock = tell, threading.Lock()
        self._threads: dict[ActorSlot, threading.Thread] = {}
        self._posts: set[ActorHandle[Any]] = set()
        self._nodes: set[ClusterNode] = set()
        self.closed = threading.Event()

    @property
    def seats(self) -> list[ActorSlot]:
        """Those that are filled, or may yet be."""
        with self._lock:
            return [seat for seat, thread in self._threads.items() if thread.is_alive()]

    def meet(self, nodes: Collection[ClusterNode]) -> None:
        for node in self._nodes - set(nodes):
            self._tell(f"{node.name} has left the cluster. What it was doing is done again elsewhere.")
        self._nodes = set(nodes)
        with self._lock:
            for post in (post for post in self._posts if post.seat.node not in nodes):
                post.gone.set()

    def fill(self, seat: ActorSlot, work: Callable[[ActorHandle[Any]], None]) -> None:
        with self._lock:
            if seat not in self._threads and not self.closed.is_set():
                self._threads[seat] = threading.Thread(target=self._keep, args=(seat, work), daemon=True)
                self._threads[seat].start()

    def close(self) -> None:
        with self._lock:
            self.closed.set()
            posts, self._posts = self._posts, set()
        dismiss(posts)
        for thread in self._threads.values():
            thread.join()

    def _keep(self, seat: ActorSlot, work: Callable[[ActorHandle[Any]], None]) -> None:
        deaths = 0
        while post := self._hire(seat):
            try:
                if post.api.code() != code_digest():
                    raise SetupError("Its kernelkiln differs from this one. Install the same on every node.")
                work(post)
                return
            except SetupError as error:
                return self._leave_out(seat, str(error))
            except ActorLost as lost:
                if (deaths := 1 if post.has_worked else deaths + 1) == LIVES:
                    return self._leave_out(seat, f"Its process dies. {lost}")
            finally:
                self._let_go(post)
            self.closed.wait(REHIRE_SECONDS)

    def _hire(self, seat: ActorSlot) -> ActorHandle[Any] | None:
        with self._lock:
            if self.closed.is_set() or seat.node not in self._nodes:
                return None
            self._posts.add(post := ActorHandle[Any](seat))
            return post

    def _let_go(self, post: ActorHandle[Any]) -> None:
        with self._lock:
            own = self._posts & {post}
            self._posts -= own
        dismiss(own)

    def _leave_out(self, seat: ActorSlot, why: str) -> None:
        if not self.closed.is_set():
            self._tell(f"{seat} is left out. {why}")
