"""Reads each task format into a `Task`. `finder.detect_format` recognises a format, and `read_task` calls it."""
