"""Starts worker processes, calls them, confines them and ends them."""
