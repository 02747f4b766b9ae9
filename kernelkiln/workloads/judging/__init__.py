"""Judges a whole model with kernels swapped in: its results against a wider run, and its wall time."""
