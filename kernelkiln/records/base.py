import functools
from collections.abc import Hashable
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


@functools.lru_cache(maxsize=1024)
def _first_like(value: Hashable) -> Hashable:
    return value


Shared = AfterValidator(_first_like)
"""For a field that thousands of records have alike, so that they hold one copy."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")
