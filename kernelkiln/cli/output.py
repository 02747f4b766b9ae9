"""Prints results to stdout and progress to stderr, with control characters escaped in both."""

import json
import sys

from kernelkiln.runs.views.terminal import plain


def print_result(text: str) -> None:
    print(plain(text), flush=True)


def print_json(data: object, indent: int | None = None) -> None:
    print(json.dumps(data, indent=indent), flush=True)


def tell(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)
