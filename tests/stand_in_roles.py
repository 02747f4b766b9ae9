"""Referees and workshops for a cluster that has no GPU. Its nodes import this file."""

import json
import os
import threading
from pathlib import Path

from cpu_bench import buffer_folder
from ray_cluster import wait_for

from kernelkiln.evaluator.building.builds import Builds
from kernelkiln.evaluator.pool.cluster.roles import Referee, Workshop
from kernelkiln.evaluator.pool.jobs import kernels_of


def read_journal(file):
    return [tuple(json.loads(line)) for line in Path(file).read_text().splitlines(keepends=True) if line[-1] == "\n"]


def write_journal(*words):
    with Path(os.environ["JOURNAL"]).open("a") as journal:
        journal.write(json.dumps([os.environ["NODE"], *words]) + "\n")


def named(job):
    return job.kind, "".join(kernel.digest for kernel in kernels_of(job))


def hang_if_doomed(*words):
    if os.environ["NODE"] == "doomed":
        write_journal(*words)
        threading.Event().wait()


class WatchedReferee(Referee):
    """The real one, on the stand-in bench. On the doomed node it finishes one verdict, and never hands in the next."""

    bench = "cpu_bench:CpuBench"
    verdicts = 0

    def open(self, *arguments):
        buffer_folder().mkdir(exist_ok=True)
        build = Builds.build
        Builds.build = lambda *given: write_journal("built by a referee") or build(*given)
        return super().open(*arguments)

    def perform(self, job, built):
        if job.kind != "prepare" and os.environ["NODE"] != "doomed":
            wait_for(lambda: ("test", "killed") in read_journal(os.environ["JOURNAL"]))
        result = super().perform(job, built)
        if job.kind != "prepare" and self.verdicts:
            hang_if_doomed("holds a job", *named(job))
        self.verdicts += job.kind != "prepare"
        write_journal("finished", *named(job))
        return result


class WatchedWorkshop(Workshop):
    def build(self, job):
        hang_if_doomed("holds a build")
        return super().build(job)
