"""Turns a live function or module into the text of a task."""
