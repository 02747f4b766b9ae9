"""What a kernel is tried on, and the rules that its answers must keep."""
