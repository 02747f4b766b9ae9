"""Reads tasks (`task_reader`) and kernels (`kernel_reader`) as text. Only `capture` runs code or loads torch."""
