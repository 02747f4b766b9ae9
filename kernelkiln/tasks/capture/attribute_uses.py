"""Lists the attributes that copied code refers to, so that a task keeps only those of a module or a config."""

import ast
from dataclasses import dataclass, field


@dataclass
class AttributeUses:
    """Attribute names in some code. A holder is the last name before the dot, as `config` in `self.config.eps`."""

    names: set[str] = field(default_factory=set)
    pairs: set[tuple[str, str]] = field(default_factory=set)
    passed_on: set[str] = field(default_factory=set)
    """The names that are used as a whole, so that their attributes may be read under another name."""
    computes_names: bool = False

    def add(self, tree: ast.AST) -> None:
        holders = set[ast.AST]()
        for node in ast.walk(tree):
            match node:
                case ast.Attribute(holder, name) | ast.Call(
                    ast.Name("getattr" | "hasattr"), [holder, ast.Constant(str(name)), *_]
                ):
                    self.names.add(name)
                    self.pairs.add((_last_name(holder), name))
                    holders.add(holder)
                case ast.Call(ast.Name("getattr" | "hasattr" | "vars")):
                    self.computes_names = True
                case ast.Name(name):
                    self.names |= {name} if name[0].isupper() else set()  # a base class that is named
            if isinstance(node, ast.Name | ast.Attribute) and node not in holders:
                self.passed_on.add(_last_name(node))

    def has(self, name: str) -> bool:
        return name in self.names

    def of(self, holder: str, name: str) -> bool:
        return (holder, name) in self.pairs

    def read_from(self, holder: str) -> set[str]:
        return self.names if holder in self.passed_on else {name for own, name in self.pairs if own == holder}

    def __or__(self, other: "AttributeUses") -> "AttributeUses":
        computes_names = self.computes_names or other.computes_names
        passed_on = self.passed_on | other.passed_on
        return AttributeUses(self.names | other.names, self.pairs | other.pairs, passed_on, computes_names)


def _last_name(node: ast.AST) -> str:
    if isinstance(node, ast.Call) and _last_name(node.func) == "super":
        return "self"
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
