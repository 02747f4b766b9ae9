"""Defines the frozen base class of all records, and annotations for their fields."""

import functools
from collections.abc import Hashable
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


@functools.lru_cache(maxsize=1024)
def _interned(value: Hashable) -> Hashable:
    return value


Shared = AfterValidator(_interned)
"""Interns a field that is equal in thousands of records, so that they hold one copy of it."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")
