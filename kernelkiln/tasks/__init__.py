"""Reads tasks and kernels as text. Only `capture` runs code or loads torch, and only when Python calls it."""
