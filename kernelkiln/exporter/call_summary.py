"""Describes an operation's verified cases and its effects in words, for the package's README."""

import collections
import re
from collections.abc import Iterable, Iterator

from kernelkiln.exporter.export_runtime import spec

# A longer run of like tensors, such as an optimiser's parameters, is only counted.
MAX_LISTED = 4


def case_arguments(operation: spec.OperationSpec, case: spec.VerifiedCase) -> str:
    """Writes the inputs and weights of a case, and its constructor's arguments."""
    parts = list(map(_described, case.values))
    if operation.forms:
        pairs = zip(_value_names(operation, operation.forms[case.form]), parts, strict=True)
        parts = list(_abridged((name, f"{name}: {part}") for name, part in pairs))
    return ", ".join(parts) + (f"; init=[{', '.join(map(_described, case.init))}]" if case.init else "")


def where_pytorch_runs(operation: spec.OperationSpec) -> Iterator[str]:
    """Yields a sentence for each kind of call that runs PyTorch at some sizes, since that is faster."""
    kinds: dict[spec.CallMode, str]
    kinds = {"eager": "An eager call", "training": "A call that autograd records", "graph": "A CUDA graph"}
    for mode, subject in kinds.items():
        if names := dict.fromkeys(size.name for case in operation.cases for size in case.timed if mode in size.slower):
            yield f"{subject} runs PyTorch, which is faster, at and near these sizes: {'; '.join(names)}."
    if names := dict.fromkeys(size.name for case in operation.cases for size in case.timed if size.loses_above):
        yield f"Every call runs PyTorch from above these sizes to the next that was timed: {'; '.join(names)}."


def written_names(operation: spec.OperationSpec) -> list[str]:
    """Names the tensors that a call writes in place at the main shape."""
    names = [_value_names(operation, form)[index] for form in operation.forms[:1] for index in form.written]
    return list(_abridged((name, name) for name in names))


def viewed_names(operation: spec.OperationSpec) -> list[str]:
    """Names the tensors that a call returns views of at the main shape."""
    bases = ((form, base) for form in operation.forms[:1] for base in form.views if base is not None)
    return list(_abridged((name, name) for name in dict.fromkeys(_value_names(operation, f)[i] for f, i in bases)))


def _value_names(operation: spec.OperationSpec, form: spec.FormSpec) -> list[str]:
    return [*form.inputs, *(f"self.{name}" for name in operation.weights)]


def _abridged(named_texts: Iterable[tuple[str, str]]) -> Iterator[str]:
    groups = collections.defaultdict(list)
    for name, text in named_texts:
        groups[re.sub(r"(?<=[.\[])\d+\b", "i", name)].append(text)
    for group, texts in groups.items():
        yield from texts if len(texts) <= MAX_LISTED else [f"{group} ({len(texts)} tensors)"]


def _described(value: object) -> str:
    if isinstance(value, spec.TensorSpec):
        strides = f" with strides ({', '.join(map(_described, value.strides))})" if value.strides else ""
        return f"{value.dtype}[{', '.join(map(_described, value.shape))}]{strides}"
    if not isinstance(value, spec.SizeFormula):
        return repr(value)
    text = "*".join(value.names if value.factor == 1 else (str(value.factor), *value.names))
    text += f"{value.offset:+}" if value.offset else ""
    return text if value.divisor == 1 else f"({text})//{value.divisor}"
