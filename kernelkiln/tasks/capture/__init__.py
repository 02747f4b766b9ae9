"""Turns a live function or module into the source of a task. The entry point is `make_task`."""
