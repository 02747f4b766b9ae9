"""Runs a kernel under compute-sanitizer."""
