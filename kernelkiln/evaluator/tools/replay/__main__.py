"""Starts a replay. It gives up /proc before torch starts threads, which Landlock would not cover afterwards."""

import importlib
from pathlib import Path

from kernelkiln.evaluator.confinement.sandbox import SHARED_MEMORY, Sandbox
from kernelkiln.evaluator.tools.replay.job import SANDBOX_FILE

if __name__ == "__main__":
    sandbox = Sandbox.model_validate_json(Path(SANDBOX_FILE).read_bytes())
    sandbox.narrow(SHARED_MEMORY)
    importlib.import_module("kernelkiln.evaluator.tools.replay.runner").replay(sandbox)
