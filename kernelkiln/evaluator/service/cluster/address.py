"""Refuses a bad cluster address at once, where Ray would try it for minutes or start a cluster of its own."""

import importlib.util
import socket
from urllib.parse import urlsplit

from kernelkiln.errors import InputError, SetupError

AUTO = "auto"
CONNECT_SECONDS = 10


def check_reachable(address: str) -> None:
    place = None if address == AUTO else host_and_port(address)
    if not importlib.util.find_spec("ray"):
        raise SetupError("--ray needs Ray. Install kernelkiln with its extra, as in: pip install './kernelkiln[ray]'")
    try:
        if place:
            socket.create_connection(place, CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise SetupError(f"No Ray cluster answers at {address}: {getattr(error, 'strerror', None) or error}.") from None


def host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.netloc == address and parts.hostname and parts.port and parts.username is None:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise InputError(
        f"--ray takes {AUTO}, or the head node's HOST:PORT as `ray start` prints it, and not {address!r}. "
        "Run the command on one of the cluster's nodes."
    )
