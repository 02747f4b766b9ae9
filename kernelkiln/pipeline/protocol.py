"""What KernelBench's protocol asks of a run, so that its figures can stand beside published ones."""

from collections.abc import Iterable, Mapping
from typing import Any

from kernelkiln.errors import InputError
from kernelkiln.records import RECORDED_MODEL, Settings, Task

# Its samples are independent answers to one prompt, each a file for load_inline.
SAMPLING = {"policy": "best_of_n", "cold": True, "language": "load_inline", "profile": False}


def protocol_defaults(given: Mapping[str, Any], values: Mapping[str, Any], has_asked: bool) -> dict[str, Any]:
    """A run that has made requests, or has the protocol already, keeps its own way of making them."""
    if not (given.get("protocol") or values.get("protocol")):
        return {}
    is_new = not (has_asked or values.get("protocol"))
    return {key: value for key, value in SAMPLING.items() if is_new or key not in values} | {"tune": 0}


def check_protocol(settings: Settings, tasks: Iterable[Task], has_seeds: bool, has_examples: bool) -> None:
    if not settings.protocol:
        return
    refused = {"--tune": settings.tune > 1, "--seed": has_seeds, "--learn-from": has_examples}
    for option in (option for option, is_given in refused.items() if is_given):
        raise InputError(f"The KernelBench protocol scores the model's own samples, so it takes no {option}.")
    if settings.model == RECORDED_MODEL:
        raise InputError("The KernelBench protocol scores a model's samples, so it takes no recorded replies.")
    for task in tasks:
        if why := task.why_not_for_kernelbench:
            raise InputError(f"{task.name}: {why}")
