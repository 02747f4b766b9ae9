"""KernelBench's figures for a set of samples, beside the judge's."""
