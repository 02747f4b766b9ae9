"""The pool of a Ray cluster: a referee for each GPU, and a workshop on each node that has CPUs."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Self

from kernelkiln.errors import OutOfTime, SetupError
from kernelkiln.evaluator.service import Machine
from kernelkiln.evaluator.service.cluster.actor_handle import ActorHandle, ActorLost, ActorSlot, connected, live_nodes
from kernelkiln.evaluator.service.cluster.actors import ActorInfo, BuildActor, GpuActor
from kernelkiln.evaluator.service.cluster.build_dispatch import BuildDispatch
from kernelkiln.evaluator.service.cluster.gpu_queue import GpuQueue, QueuedJob
from kernelkiln.evaluator.service.cluster.supervisor import ActorSupervisor
from kernelkiln.evaluator.service.environment_match import choose_environment
from kernelkiln.evaluator.service.jobs import Job, JobResult
from kernelkiln.records import Environment, Gpu

# For a first referee, and for another after the last is lost. A scheduler takes minutes to replace a node.
PATIENCE_SECONDS = 600
# For the others, once one is ready. Those that come later join the work then.
STRAGGLER_SECONDS = 30
LOOK_SECONDS, STARTING_LOOK_SECONDS = 2, 0.1


class RayPool:
    """The arguments after `address` are those of `LocalPool`."""

    def __init__(self, address: str, target: Gpu, deadline: float, preferred: Environment | None = None) -> None:
        self._target, self._deadline = target, deadline
        self._notes: list[str] = []
        self._offers: dict[ActorSlot, ActorInfo] = {}
        self._standard: ActorInfo | None = None
        self._crew, self._referees = ActorSupervisor(self._notes.append), GpuQueue(self._notes.append)
        self._workshops = BuildDispatch(self._referees.take)
        with contextlib.ExitStack() as stack:
            stack.enter_context(connected(address))
            stack.callback(self._crew.close)
            self._has_gpus = any(node.gpus for node in live_nodes())
            self._start(preferred)
            (watcher := threading.Thread(target=self._watch, daemon=True)).start()
            stack.callback(watcher.join)
            stack.callback(self._crew.closed.set)
            self._exits = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    @property
    def machine(self) -> Machine:
        assert self._standard
        now = {"slots": max(1, len(self._referees.posts)), "notes": tuple(self._notes)}
        return self._standard.machine.model_copy(update=now)

    def submit(self, job: Job) -> "Future[JobResult]":
        self._workshops.take(ticket := QueuedJob(job))
        return ticket.future

    def _start(self, preferred: Environment | None) -> None:
        def unheard() -> bool:
            return any(seat.role is GpuActor and seat not in self._offers for seat in self._crew.seats)

        def idle() -> bool:
            busy = {post.seat for post in self._referees.posts.copy()} | {post.seat for post in self._workshops.posts}
            return not busy.issuperset(seat for seat in self._crew.seats if seat in self._offers or not seat.gpus)

        self._wait_while(lambda: unheard() and not self._offers, PATIENCE_SECONDS)
        self._wait_while(unheard, STRAGGLER_SECONDS * bool(self._offers))
        if not (offers := list(self._offers.values())):
            why = self._notes or ["Other Ray jobs hold its GPUs: see `ray status`."]
            raise SetupError("\n".join(["No referee could start on the cluster.", *why]))
        offers = [offer for offer in offers if not offer.is_shared] or offers
        chosen = choose_environment([offer.machine.environment for offer in offers], preferred)
        self._standard = standard = next(offer for offer in offers if offer.machine.environment == chosen)
        self._wait_while(idle, STRAGGLER_SECONDS)
        gpus, builds = len(self._referees.posts), sum(post.seat.calls for post in self._workshops.posts)
        at_once = f"judges {gpus} at once{f' ({standard.machine.gpu.name})' * bool(chosen)}"
        self._notes += [f"The cluster builds {builds} and {at_once}.", *standard.machine.notes]
        if standard.is_shared:
            self._notes.append("No GPU of the cluster is idle, so they are shared. Their times may be off.")

    def _wait_while(self, holds: Callable[[], bool], seconds: float) -> None:
        until = time.monotonic() + seconds
        self._fill_seats()
        while holds() and time.monotonic() < until:
            if time.monotonic() >= self._deadline:
                raise OutOfTime
            time.sleep(STARTING_LOOK_SECONDS)
            self._fill_seats()

    def _fill_seats(self) -> None:
        """Without a GPU in the cluster, each node has a referee that emulates."""
        self._crew.meet(nodes := live_nodes())
        has_cpus = any(node.builds for node in nodes)
        for node in nodes:
            for place in range(node.gpus if self._has_gpus else bool(node.builds or not has_cpus)):
                self._crew.fill(ActorSlot(node, GpuActor, place, gpus=int(self._has_gpus)), self._referee)
            if node.builds:
                self._crew.fill(ActorSlot(node, BuildActor, calls=node.builds), self._workshop)

    def _referee(self, post: ActorHandle[GpuActor]) -> None:
        offer = self._offers[post.seat] = post.api.open(self._target, self._has_gpus)
        standard = self._await_standard(post)
        own, wanted = offer.machine, standard.machine
        if offer.is_shared and not standard.is_shared:
            raise SetupError("Another process uses it.")
        if (own.environment, own.can_build) != (wanted.environment, wanted.can_build):
            raise SetupError(f"It is unlike the {wanted.gpu.name} in use, or its software is. {' '.join(own.notes)}")
        self._referees.work(post)

    def _workshop(self, post: ActorHandle[BuildActor]) -> None:
        self._workshops.work(post, self._await_standard(post))

    def _await_standard(self, post: ActorHandle[GpuActor] | ActorHandle[BuildActor]) -> ActorInfo:
        while not self._standard:
            if post.gone.wait(STARTING_LOOK_SECONDS):
                raise ActorLost
        return self._standard

    def _watch(self) -> None:
        last_staffed = time.monotonic()
        while not self._crew.closed.wait(LOOK_SECONDS):
            with contextlib.suppress(Exception):  # the head may answer next time, and if not, Ray ends this process
                self._fill_seats()
            if self._referees.posts:
                last_staffed = time.monotonic()
            elif time.monotonic() - last_staffed >= PATIENCE_SECONDS:
                self._referees.fail_all(SetupError(f"The cluster has had no referee for {PATIENCE_SECONDS} seconds."))
