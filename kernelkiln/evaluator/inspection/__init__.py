"""Finds a task's inputs, outputs and costs at each shape, and other shapes at which it runs."""
