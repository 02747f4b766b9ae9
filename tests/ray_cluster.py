"""A Ray cluster of the tests' own. It starts only in a network namespace that has nothing but loopback."""

import contextlib
import fcntl
import os
import secrets
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ADDRESS = "127.0.0.1:6379"
# Ending `unshare` ends every process inside.
OWN_PROCESSES = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
OBJECT_STORE_BYTES = 200 * 2**20


def cut_off(*command):
    """The command line that runs `command` with no network."""
    as_root = ["--map-root-user"] * (os.getuid() != 0)
    return [*OWN_PROCESSES, *as_root, "--net", *map(str, command)]


def wait_for(holds, seconds=180):
    until = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < until, "waited in vain"
        time.sleep(0.05)


class Cluster:
    def __init__(self, folder):
        self._folder, self._nodes = folder, {}

    def start(self, name, cpus=1, gpus=1, hidden=None, memory=2**34, **variables):
        """The first is the head. Each has its own cache, and the others cannot see into the folder `hidden`."""
        number = len(self._nodes) + 1
        (own := self._folder / name).mkdir()
        command = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats"]
        command += [f"--num-cpus={cpus}", f"--num-gpus={gpus}", f"--object-store-memory={OBJECT_STORE_BYTES}"]
        command += [f"--node-ip-address=127.0.0.{number}", f"--min-worker-port={20000 + 1000 * number}"]
        command += [f"--max-worker-port={20999 + 1000 * number}", f"--memory={memory}"]
        if number == 1:
            command += ["--head", "--include-dashboard=false", f"--temp-dir={self._folder / 'ray'}"]
        else:
            hide = ["sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', hidden] if hidden else []
            command = [*OWN_PROCESSES, *hide, *command, f"--address={ADDRESS}"]
        variables |= {"NODE": name, "KERNELKILN_CACHE": str(own / "cache"), "TMPDIR": str(own), "PYTHONUNBUFFERED": "1"}
        with (log := own / "log").open("w") as file:
            environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)} | variables
            self._nodes[name] = node = subprocess.Popen(command, env=environment, stdout=file, stderr=file, cwd=own)
        wait_for(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()

    def kill(self, name):
        """All its processes at once, with no warning."""
        processes = psutil.Process(self._nodes[name].pid).children(recursive=True)
        self._nodes[name].kill()
        self._nodes[name].wait()
        # Its actors can still answer for a moment, even after the namespace's first process shows as a zombie.
        wait_for(lambda: not any(process.is_running() for process in processes[1:]))

    def stop(self):
        for node in reversed(self._nodes.values()):
            node.terminate() if node.args[0] != "unshare" else node.kill()
            node.wait()


@contextlib.contextmanager
def cluster():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "start this through cut_off"
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    # Short, since Ray keeps its sockets there.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        started = Cluster(Path(folder))
        try:
            yield started
        finally:
            started.stop()
