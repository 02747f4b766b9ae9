"""Builds and judges kernels. `Evaluator` runs in the caller's process, and everything that loads torch in workers."""

from kernelkiln.evaluator.evaluator import Evaluator
from kernelkiln.evaluator.faults import Fault

__all__ = ["Evaluator", "Fault"]
