"""GPU actors and build actors for a cluster that has no GPU. Its nodes import this file."""

import json
import os
import threading
from pathlib import Path

from cpu_hardware import CpuHardware, buffer_folder
from ray_cluster import wait_for

from kernelkiln.evaluator.building.build_queue import BuildQueue
from kernelkiln.evaluator.service.cluster.actors import BuildActor, GpuActor
from kernelkiln.evaluator.service.jobs import kernels_of


def read_journal(file):
    return [tuple(json.loads(line)) for line in Path(file).read_text().splitlines(keepends=True) if line[-1] == "\n"]


def write_journal(*text):
    with Path(os.environ["JOURNAL"]).open("a") as journal:
        journal.write(json.dumps([os.environ["NODE"], *text]) + "\n")


def named(job):
    return job.kind, "".join(kernel.digest for kernel in kernels_of(job))


def hang_if_doomed(*text):
    if os.environ["NODE"] == "doomed":
        write_journal(*text)
        threading.Event().wait()


class WatchedGpuActor(GpuActor):
    """The real actor, on the CPU. On the doomed node it finishes one verdict, and never returns the next."""

    hardware = CpuHardware
    verdicts = 0

    def open(self, *arguments) -> object:
        buffer_folder().mkdir(exist_ok=True)
        build = BuildQueue.build
        BuildQueue.build = lambda *given: write_journal("built by a GPU actor") or build(*given)
        return super().open(*arguments)

    def perform(self, job, built) -> tuple:
        if job.kind != "prepare" and os.environ["NODE"] != "doomed":
            wait_for(lambda: ("test", "killed") in read_journal(os.environ["JOURNAL"]))
        result = super().perform(job, built)
        if job.kind != "prepare" and self.verdicts:
            hang_if_doomed("holds a job", *named(job))
        self.verdicts += job.kind != "prepare"
        write_journal("finished", *named(job))
        return result


class WatchedBuildActor(BuildActor):
    def build(self, job) -> list:
        hang_if_doomed("holds a build")
        return super().build(job)
