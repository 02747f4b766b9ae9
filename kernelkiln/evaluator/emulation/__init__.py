"""Runs native kernels on the CPU, at small shapes, where there is no GPU."""
