"""Measures hundreds of results with few launches and one wait for the GPU, in a bounded amount of memory."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from .storage_types import decoded

# Keeps the float64 temporaries of a comparison to a few hundred megabytes.
CHUNK_ELEMENTS = 2**24


def measure_each(
    measure: Callable[..., torch.Tensor], results: Sequence[tuple[Hashable, Sequence[torch.Tensor]]]
) -> list[float]:
    """Calls `measure(option, *matrices)`, which gives a number for each row, on each result's option and tensors.

    Results that are alike share a call, as a row each. Their tensors are decoded, and all have one size.
    """
    groups: dict[Any, list[int]] = defaultdict(list)
    for number, (option, tensors) in enumerate(results):
        groups[option, tensors[0].numel(), *((tensor.dtype, tensor.device) for tensor in tensors)].append(number)
    order, measured = [], []
    for (option, size, *_), numbers in groups.items():
        rows = max(1, CHUNK_ELEMENTS // (size or 1))
        for batch in (numbers[start : start + rows] for start in range(0, len(numbers), rows)):
            columns = zip(*(results[number][1] for number in batch), strict=True)
            measured.append(measure(option, *map(_as_rows, columns)))
            order += batch
    found = dict(zip(order, to_host(measured), strict=True))
    return [found[number] for number in range(len(results))]


def _as_rows(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    rows = [decoded(tensor).reshape(1, -1) for tensor in tensors]
    return rows[0] if len(rows) == 1 else torch.cat(rows)


def chunked(*matrices: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Gives the same columns of each matrix, a chunk at a time. An empty one has one empty chunk."""
    return zip(*(matrix.split(CHUNK_ELEMENTS, -1) for matrix in matrices), strict=True)


def flat_chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    return chunked(*(decoded(tensor).reshape(-1) for tensor in tensors))


def total(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return sum(parts[1:], parts[0])


def largest(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.stack(list(parts)).amax(0)


def squares(matrix: torch.Tensor) -> torch.Tensor:
    """Sums each row's squares in float64."""
    return torch.linalg.vector_norm(matrix, dim=-1, dtype=torch.float64).square_()  # type: ignore[no-any-return]


def to_host(values: Sequence[torch.Tensor]) -> list[float]:
    """Reads all the elements of many small tensors with one wait for the GPU."""
    return (
        torch.cat([part.reshape(-1).to(values[0].device, torch.float64) for part in values]).tolist() if values else []
    )
