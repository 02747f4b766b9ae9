"""Advances a run: asks models for kernels, and has the evaluator judge them."""
