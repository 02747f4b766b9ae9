"""Reads a call of one of torch's operators, as a dispatch mode gets it."""

from collections.abc import Mapping, Sequence
from typing import Any


def named_arguments(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """By the names in the operator's schema, with the defaults of those left out."""
    defaults = {argument.name: argument.default_value for argument in func._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs or {})
