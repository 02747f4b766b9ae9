"""Builds kernels of every form, away from the GPU."""
