import socket
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray_cluster import cut_off

import kernelkiln
from kernelkiln import InputError, SetupError
from kernelkiln.evaluator.service.cluster.address import host_and_port


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's namespaces")
@pytest.mark.parametrize("name", ["test_a_killed_node", "test_nodes_that_differ_join_and_fail"])
@pytest.mark.slow
def test_on_a_cluster(name, tmp_path):
    inner = f"{Path(__file__).with_name('on_a_cluster.py')}::{name}"
    command = cut_off(
        sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/in", inner
    )
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    "address", ["local", "head", ":6379", "head:", "head:99999", "ray://head:10001", "http://head:8265"]
)
def test_what_is_no_cluster_address_is_refused(address):
    with pytest.raises(InputError, match="HOST:PORT"):
        host_and_port(address)


@given(st.text(":[]/@?#.a1 ", max_size=12))
def test_any_text_is_an_address_or_is_refused(text):
    try:
        host, port = host_and_port(text)
    except InputError:
        return
    assert host in text and text.endswith(f":{port}")


def test_an_address_where_nothing_listens_is_refused_before_a_run_is_made(leaky_file, tmp_path, endpoint):
    options = {"model": "m", "base_url": endpoint.url}
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        options["ray"] = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(SetupError, match="No Ray cluster answers at 127"):
            kernelkiln.run(leaky_file, tmp_path / "run", **options)
        with pytest.raises(InputError, match="Give one of them"):
            kernelkiln.run(leaky_file, tmp_path / "run", devices="0", **options)
    assert not (tmp_path / "run").exists()
