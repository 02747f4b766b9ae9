"""Reads the arguments of a torch operator's call inside a dispatch mode."""

from collections.abc import Mapping, Sequence
from typing import Any


def named_arguments(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the arguments by their names in the operator's schema, with defaults for those left out."""
    defaults = {argument.name: argument.default_value for argument in func._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs or {})
