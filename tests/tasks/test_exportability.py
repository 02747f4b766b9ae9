import json

import pytest
from samples import LEAKY_SOURCE

from kernelkiln import run
from kernelkiln.records import Shape, Task
from kernelkiln.tasks.model_sizes import fixed_sizes

UNEXPORTABLE = LEAKY_SOURCE.replace("return []", "return [torch.nn.Tanh()]").replace(
    "    def forward", "    def __init__(self, unused):\n        super().__init__()\n\n    def forward"
)
WARNING = "it can be judged but not exported: its constructor takes"


@pytest.fixture
def files(tmp_path):
    for name, source in {"fine.py": LEAKY_SOURCE, "odd.py": UNEXPORTABLE}.items():
        (tmp_path / name).write_text(source)
    return "fine.py", "odd.py"


def test_tasks_and_a_dry_run_say_what_cannot_be_exported(command, files, endpoint):
    fine, odd = map(json.loads, command("tasks", *files, "--json").out.splitlines())
    assert not fine["export_warnings"] and odd["export_warnings"][0].startswith(WARNING)
    assert WARNING in command("tasks", "odd.py").out
    options = ("--model", "m", "--base-url", endpoint.url, "--dry-run")
    assert f"odd: {WARNING}" in command("run", *files, *options).out


def test_tasks_says_when_dropout_is_off(command, tmp_path):
    (tmp_path / "drop.py").write_text(LEAKY_SOURCE.replace("leaky_relu(x, 0.1)", "dropout(-x, 0.1, self.training)"))
    assert "in eval mode" in command("tasks", "drop.py").out
    (tmp_path / "drop.toml").write_text("training = true")
    assert "has dropout with p = 0.1\n  in training mode" in command("tasks", "drop.py").out


def test_a_run_says_so_before_its_first_request_and_again_when_resumed(command, files, endpoint, tmp_path):
    def note(line):
        if WARNING in line:
            requests_before.append(len(endpoint.requests))

    requests_before = []
    endpoint.script("No code.")
    run(tmp_path / "odd.py", tmp_path / "run", model="m", base_url=endpoint.url, attempts=1, progress=note)
    assert requests_before == [0] and endpoint.requests
    assert WARNING in command("run", "--out", "run", "--batch").err


@pytest.mark.parametrize(
    ("code", "helpers", "fixed"),
    [
        ("class Model:\n    size = n", "", True),
        ("m = 2 * n\ndef f(): return m\nclass Model:\n    g = f", "", True),
        ("config = {}\nconfig['n'] = n\nclass Model:\n    c = config", "", True),
        ("import helpers\nhelpers.N = n\nfrom helpers import Model", "", True),
        ("from helpers import Model", "from task import n", True),
        ("from helpers import Model", "import task", True),
        ("from helpers import Model\ndef get_inputs(): return [n]", "n = 3", False),
        ("import torch\ntorch.manual_seed(n)\nclass Model(torch.nn.Module): ...", "", False),
    ],
)
def test_the_sizes_that_reach_the_model_are_found(code, helpers, fixed):
    shapes = (Shape(name="main", sizes={"n": 2}),)
    task = Task(name="op", source=f"n = 1\n{code}", files={"helpers.py": helpers}, shapes=shapes)
    assert fixed_sizes(task) == ({"n": 2} if fixed else {})
