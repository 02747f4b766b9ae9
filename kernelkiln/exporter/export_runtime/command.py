"""Runs an exported package's commands: `python -m PACKAGE test` and `python -m PACKAGE benchmark`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import torch

from kernelkiln.exporter.export_runtime import benchmark, selftest

FAILED, NO_GPU = 1, 3


def main(package: str, operations: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(f"python -m {package}", description="Checks or times the kernels on this GPU.")
    parser.add_argument("action", choices=("test", "benchmark"))
    parser.add_argument("names", nargs="*", metavar="OPERATION", help=f"Default: all of {', '.join(operations)}.")
    given = parser.parse_args()
    if unknown := [name for name in given.names if name not in operations]:
        parser.error(f"there is no operation {unknown[0]}; the package has {', '.join(operations)}")
    if not torch.cuda.is_available():
        print("torch sees no GPU, so no kernel can run here.", file=sys.stderr)
        return NO_GPU
    models = [importlib.import_module(f"{package}.{name}").Model for name in given.names or operations]
    return 0 if (selftest if given.action == "test" else benchmark).run(models) else FAILED
