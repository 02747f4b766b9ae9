"""Decides what to ask a model for next, and writes the prompt."""
