"""Builds kernels of every form without using a GPU, and caches the results."""
