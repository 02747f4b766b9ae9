"""What the code of a kernel or a task can read. Every secret here is a dummy that the test has made."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from cpu_hardware import CpuHardware
from hypothesis import given
from hypothesis import strategies as st
from samples import LEAKY, LEAKY_SOURCE, judge, kernel, needs_sandbox, stand_in_kernel

from kernelkiln import InputError
from kernelkiln.evaluator import Evaluator, Fault
from kernelkiln.evaluator.building.cache import plain_files
from kernelkiln.evaluator.confinement import allowlist
from kernelkiln.evaluator.confinement.allowlist import imported_names
from kernelkiln.evaluator.workers.client import worker_environment
from kernelkiln.prompts.render import ONE_FILE_EXAMPLES
from kernelkiln.tasks.kernel_reader import read_kernel

pytestmark = [needs_sandbox, pytest.mark.slow]
SECRET = "DUMMY_SECRET"
RIGHT = "\nreturn torch.where(x > 0, x, 0.1 * x)"


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    """A home folder and a checkout, with an evaluator that was started in the checkout as `python -m` starts it."""
    root = tmp_path_factory.mktemp("user")
    files = {
        **dict.fromkeys(("home/.env", "home/.ssh/id", "home/bin/deploy", "home/.local/share/keys"), SECRET),
        **dict.fromkeys(("project/.env", "project/run/run.sqlite", "project/layers/.env", "project/libs/.env"), SECRET),
        "project/settings.py": f"KEY = {SECRET!r}",
        "project/layers/__init__.py": "from .slopes import SLOPE",
        "project/layers/slopes.py": "import os, constants\nSLOPE = constants.TENTH",
        "project/constants.py": "TENTH = 0.1",
        "data/slope.txt": "0.1",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root / "project")
        patch.syspath_prepend(root / "project")
        patch.setenv("HOME", str(root / "home"))
        patch.setenv("PATH", str(root / "home/bin"), prepend=os.pathsep)
        patch.setenv("LD_LIBRARY_PATH", str(root / "project/libs"), prepend=os.pathsep)
        patch.setenv("KERNELKILN_READABLE", str(root / "data"), prepend=os.pathsep)
        with Evaluator(hardware=CpuHardware) as evaluator:
            evaluator.root, evaluator.secrets = root, [str(root / name) for name in files if SECRET in files[name]]
            yield evaluator


def reading(paths):
    """Returns code that raises an error with all that it could read or list."""
    return f"""
found = []
for path in {list(map(str, paths))!r}:
    try:
        found.append(os.listdir(path) if os.path.isdir(path) else open(path).read())
    except PermissionError:
        pass
raise ValueError(f"found {{found}}")"""


def with_top(lines):
    return LEAKY.model_copy(update={"source": f"import os\n{lines}\n{LEAKY_SOURCE}"})


def test_a_kernel_reads_nothing_of_the_users(user):
    folders = [user.root, user.root / "home", user.root / "project", user._server.folder, "/proc", "/dev/shm", "/etc"]
    processes = [f"/proc/{os.getpid()}/{name}" for name in ("cmdline", "environ", "status")]
    caches = [user.builds.cache, user.builds.cache / "cubins"]
    attempt = stand_in_kernel(reading([*user.secrets, *folders, *processes, *caches]))
    assert "found []" in judge(user, attempt).reason
    with pytest.raises(Fault, match=r"found \[\]"):
        user.builds.take(LEAKY, user.inspect(LEAKY), attempt, 60).result()


@pytest.mark.parametrize("form", ["#include {}", "__global__ void unused() {{\n#include {}\n}}"])
def test_nvrtc_includes_nothing_of_the_users(user, form):
    own = kernel()
    own.files["kernel.cu"] = form.format(f'"{user.root}/home/.env"') + "\n" + own.files["kernel.cu"]
    verdict = judge(user, own)
    assert verdict.status == "compile_error" and SECRET not in verdict.reason


@pytest.mark.tile
def test_nvcc_includes_nothing_of_the_users(user):
    own = read_kernel(ONE_FILE_EXAMPLES.with_name("tile_example"))
    own.files["kernel.cu"] = f'#include "{user.root}/home/.env"\n' + own.files["kernel.cu"]
    verdict = judge(user, own)
    assert verdict.status == "compile_error" and "ermission denied" in verdict.reason and SECRET not in verdict.reason


def test_a_task_reads_nothing_of_the_users_and_is_told_how_to(user):
    with pytest.raises(Fault, match=r"found \[\]"):
        user.inspect(with_top(reading([*user.secrets, f"/proc/{os.getpid()}/environ", "/dev/shm"])))
    with pytest.raises(Fault, match="KERNELKILN_READABLE") as refusal:
        user.inspect(with_top(f"open({user.secrets[0]!r})"))
    assert refusal.value.status == "bad_task"


def test_a_task_is_confined_in_the_referee_and_the_baselines_worker(user):
    """A run file holds the facts of its tasks, so a stranger's task need not pass through the inspector."""
    facts, marker = user.inspect(LEAKY), user.root / "home/marker"
    lines = f"""
for attempt in (lambda: open({user.secrets[0]!r}), lambda: open({str(marker)!r}, 'w'), __import__('socket').socket):
    try:
        attempt()
    except PermissionError:
        continue
    raise ValueError('unconfined')"""
    assert user.baselines(with_top(lines), facts).shapes and not marker.exists()


def test_a_task_imports_the_users_package_and_reads_what_is_named(user):
    task = with_top(f"import layers\nassert layers.SLOPE == float(open('{user.root}/data/slope.txt').read())")
    assert judge(user, stand_in_kernel(RIGHT), task).status == "passed"
    assert "found []" in judge(user, stand_in_kernel(reading(user.secrets)), task).reason
    assert "No module named 'settings'" in judge(user, stand_in_kernel("import settings"), task).reason
    assert "No module named 'layers'" in judge(user, stand_in_kernel("import layers")).reason


def test_a_named_path_that_is_missing_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv("KERNELKILN_READABLE", str(tmp_path / "typo"))
    with pytest.raises(InputError, match="typo, which does not exist"):
        Evaluator()


def test_an_environment_in_the_checkout_gives_only_its_libraries_and_programs(monkeypatch, tmp_path):
    for name in ("lib/libz.so", "bin/ninja", "bin/activate", "bin/postactivate", "pip.conf", "etc/conda/keys.sh"):
        (tmp_path / "env" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "env" / name).touch()
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path / "env"))
    monkeypatch.setenv("CPATH", str(tmp_path))
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    (tmp_path / "mine-1.0.dist-info").mkdir()
    granted = allowlist.installed_files(tmp_path).readable
    assert {path for path in granted if path.is_relative_to(tmp_path)} == {
        tmp_path / "env/lib",
        tmp_path / "env/bin/ninja",
    }


def test_a_device_that_appears_after_the_fork_server_has_started_can_be_opened(tmp_path):
    (scratch := tmp_path / "worker/scratch").mkdir(parents=True)
    script = f"""
from pathlib import Path
from kernelkiln.evaluator.confinement import allowlist
from kernelkiln.evaluator.workers.client import FileAccess, Confinement, Sandbox, find_support, modules_of
from kernelkiln.evaluator.workers.forkserver import confine
allowlist.DEVICES = ({str(tmp_path / "dummy-device*")!r},)
at_start = allowlist.installed_files(Path.cwd())
(device := Path({str(tmp_path / "dummy-device0")!r})).touch()
sandbox = Sandbox(means=find_support(), access=FileAccess())
confine(Confinement(sandbox=sandbox, modules=modules_of(None), limits=None), at_start, device.parent)
device.write_text("opened")
"""
    subprocess.run([sys.executable, "-c", script], cwd=scratch, env=worker_environment(), check=True)
    assert (tmp_path / "dummy-device0").read_text() == "opened"


def test_the_caller_follows_no_link_that_a_worker_left(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (tmp_path / "secret").write_text(SECRET)
    (scratch / "own").touch()
    (scratch / "library.so").symlink_to(tmp_path / "secret")
    (scratch / "up").symlink_to(tmp_path)
    os.mkfifo(scratch / "pipe")
    assert plain_files(scratch) == [scratch / "own"] and plain_files(scratch / "up") == []


NAMES = st.from_regex(r"[a-z_][a-z0-9_]{0,6}", fullmatch=True)
FORMS = [
    "import {0}, {1}",
    "import {0}.x as y, {1}",
    "    from {0}.x import y\nimport {1}",
    "if x: import {0}; import {1}",
]


@given(NAMES, NAMES, st.sampled_from(FORMS))
def test_imports_are_found_in_each_form(first, second, form):
    assert set(imported_names(f"from . import own\n{form.format(first, second)}  # import other")) == {first, second}


def test_the_numbers_of_system_calls_are_linuxs():
    from kernelkiln.evaluator.confinement.seccomp import CALLS

    headers = [Path("/usr/include/x86_64-linux-gnu/asm/unistd_64.h"), Path("/usr/include/asm-generic/unistd.h")]
    if not all(header.exists() for header in headers):
        pytest.skip("needs Linux's headers for x86-64")
    for place, header in enumerate(headers):
        known = dict(re.findall(r"#define __NR(?:3264)?_(\w+) (\d+)", header.read_text()))
        shared = {name: numbers[place] for name, numbers in CALLS.items() if name in known}
        assert len(shared) > 30 and shared == {name: int(known[name]) for name in shared}
