"""Decides which model request and which GPU job comes next, and stores their results."""
