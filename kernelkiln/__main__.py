"""Runs the command line as `python -m kernelkiln`."""

from kernelkiln.cli import main

main()
