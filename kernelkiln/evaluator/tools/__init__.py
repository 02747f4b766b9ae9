"""Runs a kernel under compute-sanitizer or Nsight Compute."""
