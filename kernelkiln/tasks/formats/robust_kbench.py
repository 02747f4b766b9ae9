"""Reads a robust-kbench task: a file with `forward_fn`, and lists of keyword arguments for its module and inputs."""

import ast
import itertools
import math
from pathlib import Path

from pydantic import BaseModel

from kernelkiln.errors import InputError
from kernelkiln.records import MAX_SHAPES, Shape, Size, Task
from kernelkiln.tasks.source import defined_names, parse_source, unused_name
from kernelkiln.tasks.text import file_named_like, read_code, read_json, suggest, validate

TASK_FILE, CONFIG_FILE, KERNEL_FILE = "func_forward.py", "config_forward.json", "forward.cu"
BACKWARD_FILE, BACKWARD_CONFIG_FILE, BACKWARD_KERNEL_FILE = "func_backward.py", "config_backward.json", "backward.cu"
BACKWARD_CLASS = "AutogradFunction"

KeywordArguments = dict[str, Size]


class _Config(BaseModel):
    single_input_configs: list[KeywordArguments] = []
    single_init_configs: list[KeywordArguments] = []
    single_shared_configs: list[KeywordArguments] = []
    multi_input_configs: list[KeywordArguments] = []
    multi_init_configs: list[KeywordArguments] = []
    multi_shared_configs: list[KeywordArguments] = []


def read(file: Path, name: str) -> Task:
    """Times the `single_` configs, and only checks the `multi_` ones, which default to the first single config."""
    tree = parse_source(source := read_code(file), file)
    backward = BACKWARD_CLASS in defined_names(tree)
    config_file = file_named_like(file.with_name(BACKWARD_CONFIG_FILE if backward else CONFIG_FILE))
    config = validate(_Config, read_json(config_file), config_file) if config_file.exists() else _Config()
    takes = {"input": _parameters(tree, "get_inputs", file), "init": _parameters(tree, "Model", file)}
    single, multi = (_combinations(config, kind, takes, config_file) for kind in ("single", "multi"))

    first, taken, variables = single[0], defined_names(tree), dict[tuple[str, str], str]()
    initial: dict[str, str] = {}
    for part, parameters in takes.items():
        for key, default in parameters.items():
            if (part, key) not in first and default is None:
                lack = "no single setting gives" if config_file.exists() else "it is missing, so nothing gives"
                raise InputError(f"{config_file}: {lack} {key}, which {file.name} needs.")
            other = ("input", key)
            is_shared = other in variables and all(
                found.get(other) == found.get((part, key)) for found in single + multi
            )
            if is_shared and (other in first or takes["input"][key] == default):
                variables[part, key] = variables[other]
            else:
                variables[part, key] = unused_name(key, taken | initial.keys())
                initial[variables[part, key]] = repr(first[part, key]) if (part, key) in first else str(default)

    weights: dict[tuple[tuple[str, Size], ...], int] = {}
    for weight, found in (*((1, found) for found in single), *((0, found) for found in multi)):
        changed = {variables[key]: value for key, value in found.items() if repr(value) != initial[variables[key]]}
        weights.setdefault(tuple(sorted(changed.items())), weight)
    shapes = (
        Shape(
            name=", ".join(f"{key}={value}" for key, value in changed) or "default", sizes=dict(changed), weight=weight
        )
        for changed, weight in weights.items()
    )
    inner = unused_name("inputs_for", taken)
    keywords = ", ".join(f"{key}={variables['input', key]}" for key in takes["input"])
    added = [
        "".join(f"{variable} = {value}\n" for variable, value in initial.items()) + f"{inner} = get_inputs\n",
        f"def get_inputs():\n    return {inner}({keywords})\n",
        f"def get_init_inputs():\n    return [{', '.join(variables['init', key] for key in takes['init'])}]\n",
    ]
    source = "\n\n".join([source.rstrip() + "\n", *added])
    return Task(name=name, source=source, shapes=tuple(shapes)).with_backward(backward)


def _parameters(tree: ast.Module, name: str, file: Path) -> dict[str, str | None]:
    """Gives the parameters of a function or of a class's constructor, each with the source of its default."""
    found = [node for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name]
    if not found:
        raise InputError(f"{file} is not a task: it does not define {name}.")
    is_class = isinstance(found[-1], ast.ClassDef)
    for node in found[-1].body if is_class else found[-1:]:
        if isinstance(node, ast.FunctionDef) and node.name == ("__init__" if is_class else name):
            names = [argument.arg for argument in node.args.args]
            defaults = [None] * (len(names) - len(node.args.defaults)) + list(map(ast.unparse, node.args.defaults))
            return dict(list(zip(names, defaults, strict=True))[1 if is_class else 0 :])  # without self
    return {}


def _combinations(
    config: _Config, kind: str, takes: dict[str, dict[str, str | None]], file: Path
) -> list[dict[tuple[str, str], Size]]:
    lists: list[list[KeywordArguments]] = [
        getattr(config, f"{kind}_{part}_configs") or [{}] for part in (*takes, "shared")
    ]
    if math.prod(map(len, lists)) > MAX_SHAPES:
        raise InputError(f"{file}: its {kind} settings make more than the limit of {MAX_SHAPES} shapes.")
    combinations = []
    for *own, shared in itertools.product(*lists):
        # A callable without parameters ignores every key: a published task gives one to such a constructor.
        given = {part: settings | shared if takes[part] else {} for part, settings in zip(takes, own, strict=True)}
        for part, settings in given.items():
            for key in settings.keys() - takes[part].keys():
                taker = "get_inputs" if part == "input" else "Model"
                hint = suggest(key, takes[part])
                raise InputError(f"{file}: a {kind} setting gives {key}, which {taker} does not take.{hint}")
        combinations.append({(part, key): value for part in takes for key, value in given[part].items()})
    return combinations
