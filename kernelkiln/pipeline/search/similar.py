"""Finds the best kernels of similar tasks, judging similarity by the operations that their sources name."""

import ast
import functools
import re
from collections.abc import Iterator, Mapping, Sequence

from kernelkiln.pipeline.search.tree import Tree
from kernelkiln.records import Example, Task
from kernelkiln.runs.run import Run

# Tasks are similar from this Jaccard index of their operations.
MIN_SIMILARITY = 0.3
# Every module has these calls, or they do no work.
IGNORED_CALLS = {
    *("super", "init", "parameter", "registerbuffer", "sequential", "modulelist", "append", "range", "len", "int"),
    *("float", "size", "to", "view", "reshape", "contiguous", "squeeze", "unsqueeze", "forward", "forwardfn", "fn"),
    *("tensor", "zeros", "ones", "empty", "rand", "randn", "isinstance", "tuple", "list"),
}
SYNONYMS = {"mm": "matmul", "bmm": "matmul", "linear": "matmul", "addmm": "matmul", "swish": "silu", "amax": "max"}
INPUT_FUNCTIONS = ("get_inputs", "get_init_inputs")


@functools.cache
def operations(source: str) -> frozenset[str]:
    """Returns the normalized names of the calls in a task's source: nn.Conv2d, F.conv2d and self.conv1 are `conv`."""
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError):
        return frozenset()
    names = set()
    for top in body:
        if isinstance(top, ast.ClassDef | ast.FunctionDef) and top.name not in INPUT_FUNCTIONS:
            for node in ast.walk(top):
                if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute | ast.Name):
                    name = node.func.attr if isinstance(node.func, ast.Attribute) else node.func.id
                    names.add(re.sub(r"_|\d+d?", "", name.lower()))
                elif isinstance(node, ast.MatMult):
                    names.add("matmul")
    return frozenset(SYNONYMS.get(name, name) for name in names) - IGNORED_CALLS


def similarity(first: str, second: str) -> float:
    one, other = operations(first), operations(second)
    return 1 if first == second else len(one & other) / (len(one | other) or 1)


def _code(task: Task) -> str:
    """Returns a task's source with that of its neighbours, which may hold all of its operations."""
    return "\n".join([task.source, *task.files.values()])


def examples_in(run: Run) -> Iterator[Example]:
    for task in run.tasks.values():
        winner = task.winner
        if winner and winner.kernel and winner.kernel.form != "pybind" and winner.speedup and winner.speedup >= 1:
            gpu = run.environment.gpu.name if run.environment else "a GPU"
            yield Example(task=task.task, kernel=winner.kernel, speedup=winner.speedup, gpu=gpu)


class SimilarKernels:
    """Picks examples for prompts from other runs' winners, and from the best so far of this run's other tasks."""

    def __init__(self, trees: Mapping[str, Tree], stored: Sequence[Example], gpu: str) -> None:
        self._trees, self._stored, self._gpu = trees, stored, gpu
        self._nearest: dict[str, list[Tree | Example]] = {}

    def for_task(self, tree: Tree, most: int) -> list[Example]:
        if tree.name not in self._nearest:
            others: list[Tree | Example] = [found for found in self._trees.values() if found is not tree]
            stored = (example for example in self._stored if example.kernel.language == tree.language)
            others += sorted(stored, key=lambda example: -example.speedup)
            scored = [(similarity(_code(tree.task), _code(other.task)), other) for other in others]
            scored.sort(key=lambda pair: -pair[0])
            self._nearest[tree.name] = [other for score, other in scored if score >= MIN_SIMILARITY]
        chosen: dict[str, Example] = {}
        for other in self._nearest[tree.name]:
            if len(chosen) >= most:
                break
            if example := other if isinstance(other, Example) else self._best_of(other):
                chosen.setdefault(_code(example.task), example)
        return list(chosen.values())

    def _best_of(self, tree: Tree) -> Example | None:
        best = tree.champion
        if not (best and best.language == tree.language and best.speedup and best.speedup >= 1) or tree.error:
            return None
        kernel = tree.attempt(best.id).kernel
        if not kernel or kernel.form == "pybind":
            return None
        return Example(task=tree.task, kernel=kernel, speedup=best.speedup, gpu=self._gpu)
