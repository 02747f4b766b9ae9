"""What a kernel's code cannot do. Each attempt is aimed at a file, socket or process that the test owns."""

import os
import shutil
import socket
import subprocess
import sys

import psutil
import pytest
from cpu_hardware import NoGpu
from samples import judge, needs_sandbox, stand_in_kernel

from kernelkiln.evaluator import Evaluator
from kernelkiln.evaluator.workers.client import worker_environment
from kernelkiln.evaluator.workers.limits import MB, Limits

RIGHT = "\nreturn torch.where(x > 0, x, 0.1 * x)"


@pytest.fixture(params=["build worker", "candidate worker"])
def attempt(request, without_gpu, on_stand_in):
    """Runs a line in each process that loads a kernel's code."""
    evaluator = without_gpu if request.param == "build worker" else on_stand_in
    return lambda line: judge(evaluator, stand_in_kernel(line + RIGHT))


def test_workers_inherit_no_secret(monkeypatch):
    for name in (
        "OPENAI_API_KEY",
        "CUDA_MPS_PIPE_DIRECTORY",
        "HF_TOKEN",
        "NVIDIA_API_KEY",
        "DATABASE_URL",
        "CUDA_VISIBLE_DEVICES",
    ):
        monkeypatch.setenv(name, "value")
    assert [name for name, value in worker_environment().items() if value == "value"] == ["CUDA_VISIBLE_DEVICES"]


@needs_sandbox
def test_a_kernel_writes_only_to_its_scratch_folder(attempt, tmp_path):
    (mine := tmp_path / "mine").write_text("kept")
    cached = os.environ["KERNELKILN_CACHE"] + "/cubins/planted"
    for line in (f"open({str(mine)!r}, 'w')", f"os.remove({str(mine)!r})", f"open({cached!r}, 'w')"):
        assert "PermissionError" in attempt(line).reason
    assert mine.read_text() == "kept"
    assert not attempt("open('own', 'w').close(); __import__('tempfile').TemporaryFile().close()").refused


@needs_sandbox
def test_a_kernel_changes_no_files_mode_owner_or_times(attempt, tmp_path):
    (mine := tmp_path / "mine").write_text("kept")
    mine.chmod(0o600)
    before = mine.stat()
    changes = (
        "chmod(path, 0o666)",
        "utime(path, (0, 0))",
        "chown(path, -1, os.getgid())",
        "setxattr(path, 'user.a', b'')",
    )
    lines = [f"path = {str(mine)!r}", *(f"os.{change}" for change in changes), "os.system(f'chmod 666 {path}')"]
    # Its own files can still be copied and touched.
    own = "from pathlib import Path; Path('a').touch(); __import__('shutil').copy2('a', 'b')"
    assert not attempt("\n".join([*lines, own])).refused
    assert "PermissionError" in attempt(f"os.utime({str(mine)!r})").reason
    assert mine.stat().st_ctime_ns == before.st_ctime_ns and mine.stat() == before


@needs_sandbox
def test_a_kernel_sends_no_datagram_and_sets_no_other_process_a_limit(attempt):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        for line in (
            "__import__('socket').socketpair(1, 2)",
            f"__import__('resource').prlimit({other.pid}, 0, (1, 1))",
        ):
            assert "PermissionError" in attempt(line).reason
        other.communicate(b"\n")


@needs_sandbox
def test_a_kernel_has_no_network(attempt, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("s") / "s")
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_server(path, family=socket.AF_UNIX):
        for arguments, address in (("", server.getsockname()), ("1", path)):
            assert "PermissionError" in attempt(f"__import__('socket').socket({arguments}).connect({address!r})").reason


@needs_sandbox
def test_a_kernel_cannot_read_or_signal_another_process(attempt):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        for line in (f"open('/proc/{other.pid}/environ').read()", f"os.kill({other.pid}, 9)"):
            assert "PermissionError" in attempt(line).reason
        other.communicate(b"\n")
    assert other.returncode == 0


@needs_sandbox
@pytest.mark.skipif(not shutil.which("setsid"), reason="needs setsid to start a daemon")
def test_a_kernels_whole_process_tree_ends_with_it(attempt):
    daemon = "__import__('subprocess').getoutput('setsid sleep 60 >/dev/null 2>&1 & echo $!')"
    pid = int(attempt(f"raise ValueError({daemon})").reason.split("ValueError: ")[1].split()[0])
    try:
        psutil.Process(pid).wait(5)
    except psutil.NoSuchProcess:
        pass
    except psutil.TimeoutExpired:
        assert psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    "message", ['{"failure": ["no GPU", None]}', '{"fault": ["bad_task", "yours", None]}', '{"fault": 1}', "[1]"]
)
def test_a_kernel_cannot_pass_the_blame(attempt, message):
    forge = f"from kernelkiln.evaluator.workers import channel; channel.send(channel._caller, {message}); time.sleep(9)"
    assert attempt(forge).status == "crashed"


@pytest.fixture(scope="module")
def strict():
    limits = Limits(memory_bytes=1500 * MB, output_bytes=MB, scratch_bytes=4 * MB, processes=8)
    with Evaluator(hardware=NoGpu, limits=limits) as evaluator:
        yield evaluator


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("kept = b'x' * 2**31", "used more than 1500 MB of memory"),
        ("print('x' * 2**21, flush=True)", "printed more than 1 MB"),
        ("[open(str(n), 'wb').write(bytes(2**20)) for n in range(6)]", "wrote more than 4 MB"),
        ("os.system('for n in 1 2 3 4 5 6 7 8 9; do sleep 20 & done')", "more than 8 processes"),
    ],
)
@pytest.mark.slow
def test_a_kernel_is_ended_past_a_limit(strict, line, phrase):
    verdict = judge(strict, stand_in_kernel(f"{line}\ntime.sleep(20)"))
    assert verdict.status == "rejected" and phrase in verdict.reason
