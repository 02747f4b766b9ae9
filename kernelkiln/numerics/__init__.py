"""Compares outputs and reads GPU traces. It imports only torch, so that each export can hold a copy."""
