"""Hands each job's kernels to a node that builds them."""

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.service.cluster.actor_handle import ActorHandle, ActorLost
from kernelkiln.evaluator.service.cluster.actors import ActorInfo, BuildActor
from kernelkiln.evaluator.service.cluster.gpu_queue import MAX_LOSSES, QueuedJob
from kernelkiln.evaluator.service.jobs import kernels_of


class BuildDispatch:
    """Every ticket goes on to `deliver`. One that no workshop could build is built by its referee."""

    def __init__(self, deliver: Callable[[QueuedJob], None]) -> None:
        self._deliver, self._lock = deliver, threading.Lock()
        self._threads: dict[ActorHandle[BuildActor], ThreadPoolExecutor] = {}
        self._loads: Counter[ActorHandle[BuildActor]] = Counter()
        self._cached_at: dict[str, ActorHandle[BuildActor]] = {}

    @property
    def posts(self) -> list[ActorHandle[BuildActor]]:
        with self._lock:
            return list(self._threads)

    def work(self, post: ActorHandle[BuildActor], standard: ActorInfo) -> None:
        if post.api.open(standard.machine.gpu, bool(standard.machine.environment)) != standard.toolchain:
            raise SetupError("Its compilers, its Python or its torch are not those of the GPUs' nodes.")
        with ThreadPoolExecutor(post.seat.calls) as threads:
            with self._lock:
                self._threads[post] = threads
            post.gone.wait()
            with self._lock:
                del self._threads[post]
        raise ActorLost

    def take(self, ticket: QueuedJob, losses: int = 0) -> None:
        """A kernel goes back to the node that has its build in the cache, and otherwise to the least busy."""
        kernels = kernels_of(ticket.job)
        with self._lock:
            posts = [post for post in self._threads if not post.gone.is_set()]
            if not (kernels and posts and losses < MAX_LOSSES):
                return self._deliver(ticket)
            if (post := self._cached_at.get(digest := kernels[0].digest)) not in posts or not post:
                post = self._cached_at[digest] = min(posts, key=lambda post: self._loads[post] / post.seat.calls)
            self._loads[post] += 1
            self._threads[post].submit(self._build, post, ticket, losses)

    def _build(self, post: ActorHandle[BuildActor], ticket: QueuedJob, losses: int) -> None:
        try:
            built = post.api.build(ticket.job)
            if any(parcel and parcel.refusal and parcel.refusal[2] == "killed" for parcel in built):
                post.outlives_the_fault()
            ticket.built, post.has_worked = built, True
        except ActorLost:
            return self.take(ticket, losses + 1)
        except Exception:  # its referee will meet the same, and say so
            pass
        finally:
            with self._lock:
                self._loads[post] -= 1
        self._deliver(ticket)
