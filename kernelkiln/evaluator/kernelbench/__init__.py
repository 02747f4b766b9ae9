"""Scores a sample as KernelBench's evaluator does, weak spots and all. docs/kernelbench.md lists its rules."""
