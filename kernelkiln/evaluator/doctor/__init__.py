"""Runs the checks of this machine that `kernelkiln doctor` prints."""
