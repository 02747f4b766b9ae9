"""Does jobs on a Ray cluster: each passes through a build actor on a node with CPUs, then to the first free GPU."""

import contextlib
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from kernelkiln.errors import OutOfTime, SetupError
from kernelkiln.evaluator.building.build_queue import BuildArtifacts
from kernelkiln.evaluator.service import Machine, choose_environment
from kernelkiln.evaluator.service.cluster import supervisor
from kernelkiln.evaluator.service.cluster.actors import ActorInfo, BuildActor, GpuActor
from kernelkiln.evaluator.service.cluster.supervisor import ActorHandle, ActorLost, ActorSlot, ActorSupervisor
from kernelkiln.evaluator.service.jobs import Job, JobFailed, JobResult, kernels_of
from kernelkiln.evaluator.service.local_pool import REST_SECONDS
from kernelkiln.records import Environment, Gpu

# A job is given up after this many lost actors. Otherwise one that brings its machine down would bring down all.
MAX_LOSSES = 3
IDLE_SECONDS = 0.5
# The wait for a first GPU actor, and for another after the last is lost. Replacing a node takes minutes.
PATIENCE_SECONDS = 600
# The wait for the other actors, once one is ready. Those that come later join the work then.
STRAGGLER_SECONDS = 30
POLL_SECONDS, STARTING_POLL_SECONDS = 2, 0.1


@dataclass
class QueuedJob:
    """A job on its way through the cluster. One thread at a time holds it, so it has only one result."""

    job: Job
    future: "Future[JobResult]" = field(default_factory=Future)
    built: Sequence[BuildArtifacts | None] = ()
    losses: int = 0


class GpuQueue:
    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self._queue: queue.SimpleQueue[QueuedJob] = queue.SimpleQueue()
        self.actors: set[ActorHandle[GpuActor]] = set()

    def put(self, queued: QueuedJob) -> None:
        self._queue.put(queued)

    def fail_all(self, error: Exception) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._queue.get_nowait().future.set_exception(error)

    def serve(self, actor: ActorHandle[GpuActor]) -> None:
        self.actors.add(actor)
        try:
            while not actor.gone.is_set():
                with contextlib.suppress(queue.Empty):
                    self._do(actor, self._queue.get(timeout=IDLE_SECONDS))
        finally:
            self.actors.remove(actor)
        raise ActorLost

    def _do(self, actor: ActorHandle[GpuActor], queued: QueuedJob) -> None:
        has_begun = False
        try:
            has_begun = bool(actor.api.code())  # an actor that died while idle is not held against the job
            actor.send_data(queued.job.task)
            result, was_killed = actor.api.perform(queued.job, queued.built)
            gpu_failed = isinstance(result, JobFailed) and result.another_gpu_may_succeed
            if gpu_failed or was_killed:
                actor.confirm_alive()
        except ActorLost:
            self._requeue(queued, actor, has_begun)
            raise
        except Exception as error:
            return queued.future.set_exception(error)
        queued.future.set_result(result)
        actor.has_worked = True
        if gpu_failed and len(self.actors) > 1:
            actor.gone.wait(REST_SECONDS)

    def _requeue(self, queued: QueuedJob, actor: ActorHandle[GpuActor], has_begun: bool) -> None:
        queued.losses += has_begun
        if queued.losses == MAX_LOSSES:
            reason = f"{MAX_LOSSES} of the cluster's GPU actors were lost in turn while they did one job."
            return queued.future.set_result(JobFailed(cause="machine", reason=reason))
        if has_begun:
            self._report(f"{actor.slot} was lost during a job for {queued.job.task.name}, which is done again.")
        self._queue.put(queued)


class BuildDispatch:
    """Has build actors build each job, then calls `deliver`. What none could build is built by its GPU actor."""

    def __init__(self, deliver: Callable[[QueuedJob], None]) -> None:
        self._deliver, self._lock = deliver, threading.Lock()
        self._threads: dict[ActorHandle[BuildActor], ThreadPoolExecutor] = {}
        self._loads: Counter[ActorHandle[BuildActor]] = Counter()
        self._cached_at: dict[str, ActorHandle[BuildActor]] = {}

    @property
    def actors(self) -> list[ActorHandle[BuildActor]]:
        with self._lock:
            return list(self._threads)

    def serve(self, actor: ActorHandle[BuildActor], chosen: ActorInfo) -> None:
        if actor.api.open(chosen.machine.gpu, bool(chosen.machine.environment)) != chosen.toolchain:
            raise SetupError("Its compilers, Python or torch differ from the GPU nodes', so it builds nothing.")
        with ThreadPoolExecutor(actor.slot.calls) as threads:
            with self._lock:
                self._threads[actor] = threads
            actor.gone.wait()
            with self._lock:
                del self._threads[actor]
        raise ActorLost

    def put(self, queued: QueuedJob, losses: int = 0) -> None:
        """Sends a job to the node whose cache has its kernel, or else to the least busy one."""
        kernels = kernels_of(queued.job)
        with self._lock:
            actors = [actor for actor in self._threads if not actor.gone.is_set()]
            if not (kernels and actors and losses < MAX_LOSSES):
                return self._deliver(queued)
            if (actor := self._cached_at.get(digest := kernels[0].digest)) not in actors or not actor:
                actor = self._cached_at[digest] = min(actors, key=lambda actor: self._loads[actor] / actor.slot.calls)
            self._loads[actor] += 1
            self._threads[actor].submit(self._build, actor, queued, losses)

    def _build(self, actor: ActorHandle[BuildActor], queued: QueuedJob, losses: int) -> None:
        try:
            actor.send_data(queued.job.task)
            built = actor.api.build(queued.job)
            if any(artifacts and artifacts.refusal and artifacts.refusal[2] == "killed" for artifacts in built):
                actor.confirm_alive()
            queued.built, actor.has_worked = built, True
        except ActorLost:
            return self.put(queued, losses + 1)
        except Exception:  # the GPU actor builds it again, and reports the error
            pass
        finally:
            with self._lock:
                self._loads[actor] -= 1
        self._deliver(queued)


class RayPool(contextlib.ExitStack):
    """The pool of a Ray cluster, and a context manager. The arguments after `address` are those of `LocalPool`."""

    def __init__(self, address: str, target: Gpu, deadline: float, preferred: Environment | None = None) -> None:
        super().__init__()
        self._target, self._deadline = target, deadline
        self._notes: list[str] = []
        self._opened: dict[ActorSlot, ActorInfo] = {}
        self._chosen: ActorInfo | None = None
        """The GPU actor whose environment and toolchain all others must match."""
        self._supervisor, self._gpu_queue = ActorSupervisor(self._notes.append), GpuQueue(self._notes.append)
        self._builds = BuildDispatch(self._gpu_queue.put)
        with contextlib.ExitStack() as stack:
            stack.enter_context(supervisor.connected(address))
            stack.callback(self._supervisor.close)
            self._has_gpus = any(node.gpus for node in supervisor.live_nodes())
            self._start(preferred)
            (watcher := threading.Thread(target=self._watch, daemon=True)).start()
            stack.callback(watcher.join)
            stack.callback(self._supervisor.closed.set)
            self.push(stack.pop_all())

    @property
    def machine(self) -> Machine:
        assert self._chosen
        now = {"slots": max(1, len(self._gpu_queue.actors)), "notes": tuple(self._notes)}
        return self._chosen.machine.model_copy(update=now)

    def submit(self, job: Job) -> "Future[JobResult]":
        self._builds.put(queued := QueuedJob(job))
        return queued.future

    def _start(self, preferred: Environment | None) -> None:
        def some_unopened() -> bool:
            return any(slot.actor_class is GpuActor and slot not in self._opened for slot in self._supervisor.slots)

        def some_not_serving() -> bool:
            serving: list[ActorHandle[Any]] = [*self._gpu_queue.actors.copy(), *self._builds.actors]
            busy = {actor.slot for actor in serving}
            return not busy.issuperset(slot for slot in self._supervisor.slots if slot in self._opened or not slot.gpus)

        self._wait_while(lambda: some_unopened() and not self._opened, PATIENCE_SECONDS)
        self._wait_while(some_unopened, STRAGGLER_SECONDS if self._opened else 0)
        if not (infos := list(self._opened.values())):
            why = self._notes or ["Other Ray jobs hold its GPUs: see `ray status`."]
            raise SetupError("\n".join(["No GPU actor could start on the cluster.", *why]))
        infos = [info for info in infos if not info.is_shared] or infos
        environment = choose_environment([info.machine.environment for info in infos], preferred)
        self._chosen = chosen = next(info for info in infos if info.machine.environment == environment)
        self._wait_while(some_not_serving, STRAGGLER_SECONDS)
        gpus, builds = len(self._gpu_queue.actors), sum(actor.slot.calls for actor in self._builds.actors)
        at_once = f"judges {gpus} at once" + (f" ({chosen.machine.gpu.name})" if environment else "")
        self._notes += [f"The cluster builds {builds} and {at_once}.", *chosen.machine.notes]
        if chosen.is_shared:
            self._notes.append("No GPU of the cluster is idle, so they are shared. Their times may be off.")

    def _wait_while(self, holds: Callable[[], bool], seconds: float) -> None:
        until = time.monotonic() + seconds
        self._fill_slots()
        while holds() and time.monotonic() < until:
            if time.monotonic() >= self._deadline:
                raise OutOfTime
            time.sleep(STARTING_POLL_SECONDS)
            self._fill_slots()

    def _fill_slots(self) -> None:
        """Starts actors on new nodes. In a cluster without GPUs, each node has a GPU actor that emulates."""
        self._supervisor.update_nodes(nodes := supervisor.live_nodes())
        has_cpus = any(node.builds for node in nodes)
        for node in nodes:
            for number in range(node.gpus if self._has_gpus else bool(node.builds or not has_cpus)):
                self._supervisor.fill(ActorSlot(node, GpuActor, number, gpus=int(self._has_gpus)), self._serve_gpu)
            if node.builds:
                self._supervisor.fill(ActorSlot(node, BuildActor, calls=node.builds), self._serve_builds)

    def _serve_gpu(self, actor: ActorHandle[GpuActor]) -> None:
        info = self._opened[actor.slot] = actor.api.open(self._target, self._has_gpus)
        chosen = self._await_choice(actor)
        own, wanted = info.machine, chosen.machine
        if info.is_shared and not chosen.is_shared:
            raise SetupError("Another process uses it.")
        if (own.environment, own.can_build) != (wanted.environment, wanted.can_build):
            raise SetupError(f"It is unlike the {wanted.gpu.name} in use, or its software is. {' '.join(own.notes)}")
        self._gpu_queue.serve(actor)

    def _serve_builds(self, actor: ActorHandle[BuildActor]) -> None:
        self._builds.serve(actor, self._await_choice(actor))

    def _await_choice(self, actor: ActorHandle[GpuActor] | ActorHandle[BuildActor]) -> ActorInfo:
        while not self._chosen:
            if actor.gone.wait(STARTING_POLL_SECONDS):
                raise ActorLost
        return self._chosen

    def _watch(self) -> None:
        last_had_gpu = time.monotonic()
        while not self._supervisor.closed.wait(POLL_SECONDS):
            with contextlib.suppress(Exception):  # the head may answer next time, and if not, Ray ends this process
                self._fill_slots()
            if self._gpu_queue.actors:
                last_had_gpu = time.monotonic()
            elif time.monotonic() - last_had_gpu >= PATIENCE_SECONDS:
                self._gpu_queue.fail_all(SetupError(f"The cluster has had no GPU actor for {PATIENCE_SECONDS} s."))
