"""Gives fresh facts the layouts of a run's stored ones, which an export dispatches by.

Judges before version 4 made every input dense. Their kernels are exported for those layouts, so are checked on them.
"""

import math
from collections.abc import Iterable

from kernelkiln.exporter.export_runtime.spec import dense_strides
from kernelkiln.records import Case, ShapeFacts, TaskFacts, TensorFacts


def with_stored_layouts(fresh: TaskFacts, stored: TaskFacts) -> TaskFacts:
    known: dict[str, list[TensorFacts]] = {}
    for shape in (*stored.shapes.values(), *(case.facts for case in stored.in_range)):
        for given in shape.inputs:
            known.setdefault(given.name, []).extend(filter(None, [given.tensor]))

    def as_stored(name: str, tensor: TensorFacts) -> TensorFacts:
        earlier = [other for other in known.get(name, ()) if len(other.shape) == len(tensor.shape)]
        if tensor.is_dense or not earlier or not all(other.is_dense for other in earlier):
            return tensor
        return _dense_like(tensor, earlier)

    def changed(facts: ShapeFacts) -> ShapeFacts:
        inputs = (g.model_copy(update={"tensor": g.tensor and as_stored(g.name, g.tensor)}) for g in facts.inputs)
        writes = {name: as_stored(name, tensor) for name, tensor in facts.writes.items()}
        return facts.model_copy(update={"inputs": tuple(inputs), "writes": writes})

    def cases(found: Iterable[Case]) -> tuple[Case, ...]:
        return tuple(Case(shape=case.shape, facts=changed(case.facts)) for case in found)

    shapes = {name: changed(facts) for name, facts in fresh.shapes.items()}
    return TaskFacts(shapes=shapes, **{name: cases(found) for name, found in fresh if name != "shapes"})


def _dense_like(tensor: TensorFacts, earlier: list[TensorFacts]) -> TensorFacts:
    """Orders the dimensions as a stored tensor of this shape does. Ranges are sampled anew, so there may be none."""
    like = max(earlier, key=lambda other: (other.shape == tensor.shape, sum(size > 1 for size in other.shape)))
    order = tuple(sorted(range(len(like.shape)), key=lambda dimension: -like.strides[dimension]))
    repeats = math.prod(tensor.shape) // math.prod(tensor.distinct_shape)
    strides = like.strides if like.shape == tensor.shape else tuple(dense_strides(tensor.shape, order))
    return tensor.model_copy(update={"strides": strides, "size_bytes": tensor.size_bytes * repeats})
