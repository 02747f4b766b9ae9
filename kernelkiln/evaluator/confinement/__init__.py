"""Keeps the code of tasks and kernels from the user's files, processes and network. Needs no privileges."""
