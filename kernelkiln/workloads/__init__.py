"""Profiles a whole model, makes tasks of its regions, and judges the model with their winners swapped in."""
