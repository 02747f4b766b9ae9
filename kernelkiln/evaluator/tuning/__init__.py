"""Chooses values for a launcher's `tune()` settings, shape by shape."""
