"""The two sets of built-in tasks, as their runs name them."""

import tomllib

from samples import CHECKOUT

HARD_TASKS = tomllib.loads((CHECKOUT / "benchmarks/hard.toml").read_text())["tasks"]
SIXTEEN = sorted(tomllib.loads((CHECKOUT / "benchmarks/sixteen.toml").read_text())["tasks"])
