"""Does jobs on this machine, with one evaluator and one thread for each GPU, so each does one job at a time."""

import contextlib
import functools
import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor

from kernelkiln.errors import SetupError
from kernelkiln.evaluator.building.build_queue import Build
from kernelkiln.evaluator.evaluator import Evaluator
from kernelkiln.evaluator.faults import MachineFault
from kernelkiln.evaluator.service import Machine, choose_environment, machine_of
from kernelkiln.evaluator.service.devices import DeviceSelection
from kernelkiln.evaluator.service.jobs import Evaluate, Job, JobFailed, JobResult, Prepare, ScoreSample, perform
from kernelkiln.records import Environment, Gpu

# A GPU that is short of memory, or failing, leaves the queue to the others for this long.
REST_SECONDS = 60


class LocalPool(contextlib.AbstractContextManager["LocalPool"]):
    """The pool of local GPUs. `target` is what to build for without one. Of unlike GPUs, `preferred` ones are used."""

    def __init__(
        self, choice: DeviceSelection, target: Gpu, deadline: float, preferred: Environment | None = None
    ) -> None:
        self._queue: queue.SimpleQueue[tuple[Job, Future[JobResult]] | None] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []
        self._exits: dict[Evaluator, contextlib.ExitStack] = {}
        try:
            for device in choice.devices:
                stack = contextlib.ExitStack()
                self._exits[stack.enter_context(Evaluator(target, deadline, device=device))] = stack
            evaluators = self._start_alike(preferred)
            self._first, self._choice, self.environment = evaluators[0], choice, evaluators[0].environment
            builds = self._first.builds
        except BaseException:
            self.close()
            raise
        for evaluator in evaluators:
            evaluator.builds = builds
            self._threads.append(threading.Thread(target=self._work, args=(evaluator,), daemon=True))
            self._threads[-1].start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, job: Job, wait_for_build: bool = True) -> "Future[JobResult]":
        """Queues a job once its kernel is built, so that no build holds up a GPU that has other work.

        A caller with one job at a time turns `wait_for_build` off, so that the GPU's workers start during the build.
        """
        future: Future[JobResult] = Future()
        if (build := self.start_build(job)) and wait_for_build:
            build.add_done_callback(lambda _: self._queue.put((job, future)))
        else:
            self._queue.put((job, future))
        return future

    def start_build(self, job: Job) -> Build | None:
        """Starts to build the kernel of a job that needs it. It may be called long before the job is submitted."""
        if not isinstance(job, Prepare):
            self._first.builds.cubin_store.put(job.cubins)
        if isinstance(job, Evaluate | ScoreSample):
            return self._first.builds.start(job.task, job.facts, job.kernel, job.timeout)
        return None

    def close(self) -> None:
        """Aborts running jobs. The evaluator that owns the builds closes first, or the others would wait for them."""
        self._closed.set()
        for stack in self._exits.values():
            stack.close()
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self, evaluator: Evaluator) -> None:
        while (taken := self._queue.get()) and not self._closed.is_set():
            job, future = taken
            try:
                future.set_result(result := perform(evaluator, job))
            except Exception as error:
                future.set_exception(error)
                continue
            if isinstance(result, JobFailed) and result.another_gpu_may_succeed and self._threads[1:]:
                self._closed.wait(REST_SECONDS)

    def _start_alike(self, preferred: Environment | None) -> list[Evaluator]:
        """Starts the evaluators side by side, and closes those that fail or have another environment."""
        threads = ThreadPoolExecutor(len(self._exits))
        asked = {found: threads.submit(getattr, found, "environment") for found in self._exits}
        threads.shutdown(wait=False)  # otherwise Ctrl-C would wait for the workers to start
        if not (started := [found for found, future in asked.items() if not future.exception()]):
            error = next(iter(asked.values())).exception()
            if isinstance(error, MachineFault) and error.code == "out_of_memory":
                raise SetupError("Another process holds all of the GPU's memory. See nvidia-smi, and use another GPU.")
            raise error or AssertionError
        chosen = choose_environment([found.environment for found in started], preferred)
        alike = [found for found in started if found.environment == chosen]
        for other in [found for found in self._exits if found not in alike]:
            self._exits.pop(other).close()
        return alike

    @functools.cached_property
    def machine(self) -> Machine:
        """Describes the pool. Read this before submitting a job, since it calls the first GPU's referee."""
        first, notes, slots = machine_of(self._first), list(self._choice.notes), len(self._threads)
        if left_out := len(self._choice.devices) - slots:
            notes.append(f"{left_out} of the GPUs did not start, or are unlike the {first.gpu.name}, and are left out.")
        if slots > 1:
            notes.append(f"Working on {slots} GPUs.")
        return first.model_copy(update={"slots": slots, "notes": (*(notes if first.environment else ()), *first.notes)})
