"""Decides what to ask for next, and when to stop."""
