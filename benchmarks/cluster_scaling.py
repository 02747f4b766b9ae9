"""How well a run keeps 16 GPU actors of a Ray cluster busy, against one. Needs no GPU, and takes eight minutes.

The cluster is real, in a network namespace on this machine: a head, and a node for every eight GPU actors. The
evaluator is a stand-in that sleeps, and so is the builder, whose artifacts of 1 MB travel as real ones do. Each actor
has as much to do in both runs. The time is the whole command's, from reading the tasks to leaving the cluster.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from fake_endpoint import FakeEndpoint
from ray_cluster import ADDRESS, cluster, cut_off
from scripted_actors import ScriptedBuildActor, ScriptedGpuActor
from scripted_pool import replies, write_tasks

from kernelkiln.evaluator.service.cluster import pool
from kernelkiln.pipeline.start import advance
from kernelkiln.runs.kernelbench.metrics import metrics_of
from kernelkiln.runs.storage.reader import open_leaderboard
from kernelkiln.runs.views.terminal import table

WORKERS, A_NODE, TASKS_A_WORKER, SAMPLES = (1, 16), 8, 8, 10
# Shorter than a real verdict, so that the pool's own costs weigh more.
JOB_SECONDS, BUILD_SECONDS = 1, 1


def measure(workers: int, out: Path) -> None:
    submit, jobs = pool.RayPool.submit, []
    counting = mock.patch.object(pool.RayPool, "submit", lambda self, job: jobs.append(job.kind) or submit(self, job))
    actors = mock.patch.multiple(pool, GpuActor=ScriptedGpuActor, BuildActor=ScriptedBuildActor)
    with cluster() as started, FakeEndpoint().serving() as endpoint, actors, counting:
        started.start("head", cpus=0, gpus=0)
        for first in range(0, workers, A_NODE):
            gpus, seconds = min(A_NODE, workers), {"JOB_SECONDS": str(JOB_SECONDS), "BUILD_SECONDS": str(BUILD_SECONDS)}
            started.start(f"node{first}", cpus=4 * gpus, gpus=gpus, memory=gpus * 2**34, **seconds)
        endpoint.improvise = lambda _: replies(20 + len(endpoint.requests) % 70)[0]
        tasks = write_tasks(out.with_name("tasks"), **{f"t{n}": f"x + {n}" for n in range(TASKS_A_WORKER * workers)})
        options = {"model": "scripted", "base_url": endpoint.url, "attempts": SAMPLES, "protocol": "kernelbench"}
        began = time.perf_counter()
        advance(tasks, out.with_name("run"), options | {"ray": ADDRESS})
        out.write_text(f"{len(jobs)} {time.perf_counter() - began}")
    leaderboard = open_leaderboard(out.with_name("run"))
    assert metrics_of(leaderboard).scored == SAMPLES * TASKS_A_WORKER * workers
    assert all(part.winner for part in leaderboard.tasks.values())


def main() -> None:
    rows, rates = [], []
    for workers in WORKERS:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(cut_off(sys.executable, __file__, workers, out := Path(folder, "out")), check=True)
            jobs, seconds = map(float, out.read_text().split())
        rates.append(rate := jobs / seconds / workers)
        shares = {"time at work": f"{rate * JOB_SECONDS:.1%}", "efficiency": f"{rate / rates[0]:.1%}"}
        rows.append({"GPU actors": str(workers), "jobs": f"{jobs:.0f}", "s": f"{seconds:.1f}"} | shares)
    print(f"{os.cpu_count()} cores\n{table(rows)}")


if __name__ == "__main__":
    measure(int(sys.argv[1]), Path(sys.argv[2])) if sys.argv[1:] else main()
