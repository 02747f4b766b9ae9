"""Times kernels and baselines, and draws conclusions from the samples."""
