"""Writes a call's nesting as short lines of Python, for a prompt."""

import itertools

from kernelkiln.runtime.call_structure import LEAF, CallStructure, Node

MAX_LINE = 1500
# A longer run of equal items is written once, with its count.
MAX_REPEATS = 3


def outline(structure: CallStructure) -> tuple[str, ...]:
    lines = [
        f"{name} = {_text(node)}"
        for name, node in zip(structure.names, structure.arguments, strict=True)
        if node != LEAF
    ]
    by_name = structure.names[structure.positional :]
    lines += [f"# given by name: {', '.join(by_name)}"] if by_name else []
    lines += [f"{stored.name} = {_text(stored.value)}  # assigned by forward" for stored in structure.assignments]
    lines.append(f"return {_text(structure.returns)}")
    return tuple(line if len(line) <= MAX_LINE else line[:MAX_LINE] + " ..." for line in lines)


def _text(node: Node) -> str:
    name = node.text.rpartition(":")[2]
    if node.kind in ("leaf", "literal", "device", "named"):
        named = node.text.replace(":", ".") if node.text.startswith("torch") else name
        return {"leaf": "Tensor", "literal": node.text, "device": "device", "named": named}[node.kind]
    items = list(map(_text, node.children))
    if name == "dict":
        return "{" + ", ".join(f"{key!r}: {item}" for key, item in zip(node.keys, items, strict=True)) + "}"
    if node.keys != tuple(range(len(items))):
        return f"{name}({', '.join(f'{key}={item}' for key, item in zip(node.keys, items, strict=True))})"
    runs = [(item, len(list(run))) for item, run in itertools.groupby(items)]
    listed = ", ".join(f"*[{item}] * {n}" if n > MAX_REPEATS else ", ".join([item] * n) for item, n in runs)
    return f"[{listed}]" if name == "list" else f"({listed})" if name == "tuple" else f"{name}({listed})"
