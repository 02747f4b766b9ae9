"""Runs a kernel in a process of its own, for a tool of NVIDIA's to watch."""
