"""Stores a run in one file, ranks its attempts and shows them. Nothing here runs a run's code or needs torch."""
