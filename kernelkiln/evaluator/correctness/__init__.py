"""Checks a kernel's results: the inputs that it is tried on, the reference, and the rules that it must keep."""
