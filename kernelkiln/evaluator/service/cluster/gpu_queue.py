"""The queue of jobs that are ready for a GPU, and each referee's turn at it."""

import contextlib
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from kernelkiln.evaluator.building.artifacts import BuildArtifacts
from kernelkiln.evaluator.service.cluster.actor_handle import ActorHandle, ActorLost
from kernelkiln.evaluator.service.cluster.actors import GpuActor
from kernelkiln.evaluator.service.jobs import Job, JobFailed, JobResult
from kernelkiln.evaluator.service.local_pool import REST_SECONDS

# Or one job that brings its machine down would bring them all down in turn.
MAX_LOSSES = 3
IDLE_SECONDS = 0.5


@dataclass
class QueuedJob:
    """One thread at a time holds it, so its job has one result however often it is begun."""

    job: Job
    future: "Future[JobResult]" = field(default_factory=Future)
    built: Sequence[BuildArtifacts | None] = ()
    losses: int = 0


class GpuQueue:
    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell
        self._queue: queue.SimpleQueue[QueuedJob] = queue.SimpleQueue()
        self.posts: set[ActorHandle[GpuActor]] = set()

    def take(self, ticket: QueuedJob) -> None:
        self._queue.put(ticket)

    def fail_all(self, error: Exception) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._queue.get_nowait().future.set_exception(error)

    def work(self, post: ActorHandle[GpuActor]) -> None:
        self.posts.add(post)
        try:
            while not post.gone.is_set():
                with contextlib.suppress(queue.Empty):
                    self._do(post, self._queue.get(timeout=IDLE_SECONDS))
        finally:
            self.posts.remove(post)
        raise ActorLost

    def _do(self, post: ActorHandle[GpuActor], ticket: QueuedJob) -> None:
        has_begun = False
        try:
            has_begun = bool(post.api.code())  # one that died while idle is not held against the job
            result, was_killed = post.api.perform(ticket.job, ticket.built)
            is_ailing = isinstance(result, JobFailed) and result.is_of_the_gpu
            if is_ailing or was_killed:
                post.outlives_the_fault()
        except ActorLost:
            self._give_back(ticket, post, has_begun)
            raise
        except Exception as error:
            return ticket.future.set_exception(error)
        ticket.future.set_result(result)
        post.has_worked = True
        if is_ailing and len(self.posts) > 1:
            post.gone.wait(REST_SECONDS)

    def _give_back(self, ticket: QueuedJob, post: ActorHandle[GpuActor], has_begun: bool) -> None:
        ticket.losses += has_begun
        if ticket.losses == MAX_LOSSES:
            reason = f"{MAX_LOSSES} of the cluster's referees were lost in turn while they did one job."
            return ticket.future.set_result(JobFailed(cause="machine", reason=reason))
        if has_begun:
            self._tell(f"{post.seat} was lost during a job for {ticket.job.task.name}, which is done again.")
        self._queue.put(ticket)
