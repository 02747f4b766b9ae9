"""Compares outputs and reads GPU traces. It imports only torch and runtime/, so that each export can hold a copy."""
