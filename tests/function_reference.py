"""Compares a function with a reference function in this process, as an export's self-test does."""

import torch

from kernelkiln.numerics.comparison import widen
from kernelkiln.numerics.decision import OutputComparison, WrongOutput
from kernelkiln.numerics.tolerance import ErrorLimit
from kernelkiln.runtime.gradients import as_outputs


class FunctionReference:
    def __init__(self, function):
        self.function, self.runs = function, 0

    def native(self, inputs):
        self.runs += 1
        return as_outputs(self.function(*(value.clone() for value in inputs)))

    def exact(self, inputs, jitter=0):
        return self.native([widen(value, torch.float64, jitter) for value in inputs])

    def allowance(self, output):
        return ErrorLimit(output.dtype)


def refusal(reference, kernel, inputs):
    """Gives the reason for which the kernel's results are refused, or None."""
    try:
        OutputComparison(FunctionReference(reference), list(inputs), as_outputs(kernel(*inputs)), False).errors()
    except WrongOutput as error:
        return str(error)
    return None
