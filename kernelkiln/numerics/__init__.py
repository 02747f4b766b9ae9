"""Tolerances, output comparison and trace reading. The judge and every export run this same code."""
