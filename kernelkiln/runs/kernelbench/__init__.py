"""Computes KernelBench's metrics for a set of samples, and sets the judge's beside them."""
