"""The queue of jobs that are ready for a GPU, and each referee's turn at it."""

import contextlib
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from kernelkiln.evaluator.building.parcels import Parcel
from kernelkiln.evaluator.pool.cluster.posts import Lost, Post
from kernelkiln.evaluator.pool.jobs import Job, Result, Undone
from kernelkiln.evaluator.pool.local import REST_SECONDS
from kernelkiln.evaluator.pool.perform import complaints

# Or one job that brings its machine down would bring them all down in turn.
MAX_LOSSES = 3
KILLED = "SIGKILL"
IDLE_SECONDS = 0.5


@dataclass
class Ticket:
    """One thread at a time holds it, so its job has one result however often it is begun."""

    job: Job
    future: "Future[Result]" = field(default_factory=Future)
    built: Sequence[Parcel | None] = ()
    losses: int = 0


class Referees:
    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell
        self._queue: queue.SimpleQueue[Ticket] = queue.SimpleQueue()
        self.posts: set[Post] = set()

    def take(self, ticket: Ticket) -> None:
        self._queue.put(ticket)

    def fail_all(self, error: Exception) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._queue.get_nowait().future.set_exception(error)

    def work(self, post: Post) -> None:
        self.posts.add(post)
        try:
            while not post.gone.is_set():
                with contextlib.suppress(queue.Empty):
                    self._do(post, self._queue.get(timeout=IDLE_SECONDS))
        finally:
            self.posts.remove(post)
        raise Lost

    def _do(self, post: Post, ticket: Ticket) -> None:
        has_begun = False
        try:
            has_begun = bool(post.call("code"))  # one that died while idle is not held against the job
            result: Result = post.call("perform", ticket.job, ticket.built)
            is_ailing = isinstance(result, Undone) and result.is_of_the_gpu
            if is_ailing or KILLED in complaints(result):
                post.outlives_the_fault()
        except Lost:
            self._give_back(ticket, post, has_begun)
            raise
        except Exception as error:
            return ticket.future.set_exception(error)
        ticket.future.set_result(result)
        post.has_worked = True
        if is_ailing and len(self.posts) > 1:
            post.gone.wait(REST_SECONDS)

    def _give_back(self, ticket: Ticket, post: Post, has_begun: bool) -> None:
        ticket.losses += has_begun
        if ticket.losses == MAX_LOSSES:
            reason = f"{MAX_LOSSES} of the cluster's referees were lost in turn while they did one job."
            return ticket.future.set_result(Undone(cause="machine", reason=reason))
        if has_begun:
            self._tell(f"{post.seat} was lost during a job for {ticket.job.task.name}, which is done again.")
        self._queue.put(ticket)
