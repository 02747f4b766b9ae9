"""GPU actors and build actors that do no real work, as in scripted_pool. A cluster's nodes import this file."""

import os
import time

from scripted_pool import ScriptedPool, real

from kernelkiln.evaluator.building.build_queue import BuildArtifacts
from kernelkiln.evaluator.service.cluster.actors import Actor, ActorInfo
from kernelkiln.evaluator.service.jobs import kernels_of

ARTIFACT_BYTES = 2**20


class ScriptedGpuActor(Actor):
    def code(self) -> str:
        return os.environ.get("CODE") or super().code()

    def open(self, target, has_gpu) -> object:
        environment = real().baselines.environment
        self.pool = ScriptedPool(environment=environment.model_copy(update={"torch": os.environ.get("RELEASE", "2")}))
        return ActorInfo(machine=self.pool.machine, toolchain="scripted")

    def perform(self, job, built) -> tuple:
        time.sleep(float(os.environ.get("JOB_SECONDS", 0)))
        if any("fatal" in kernel.files["kernel.cu"] for kernel in kernels_of(job)):
            os._exit(1)
        return self.pool.perform(job), False


class ScriptedBuildActor(Actor):
    def open(self, gpu, has_gpu) -> object:
        return os.environ.get("RELEASE", "scripted")

    def build(self, job) -> list:
        time.sleep(float(os.environ.get("BUILD_SECONDS", 0)))
        return [
            BuildArtifacts("scripted", None, None, {"key": bytes(ARTIFACT_BYTES)}, {}, {}, ()) for _ in kernels_of(job)
        ]
