"""Finds what a task takes, gives and costs at each shape, and smaller shapes at which it still runs."""
