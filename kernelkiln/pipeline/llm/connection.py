"""Makes HTTP requests to one endpoint, with TCP keepalive, limits on time and size, and no redirect elsewhere."""

import contextlib
import itertools
import json
import socket
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import httpx2

from kernelkiln.errors import SetupError
from kernelkiln.pipeline.llm.replies import SIZE_LIMIT, TIME_LIMIT, OverLimit

CONNECT_SECONDS = 10
# Probes start after a minute of silence, since some NATs forget a connection after four. Six lost ones end it.
# macOS calls the first option TCP_KEEPALIVE.
KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 20, "TCP_KEEPCNT": 6}
# The limit on a whole body, or on one event of a stream. The largest reply fits, with JSON's escapes.
MAX_BODY_BYTES = 32 * 2**20
MAX_REDIRECTS = 3
# After any other redirect the request would go on without its body.
REPEATING_REDIRECTS = (307, 308)
EVENT_STREAM = "text/event-stream"


class HttpResponse:
    """An HTTP response that is still arriving, to be read as text or as server-sent events."""

    def __init__(self, response: httpx2.Response, chunks: Iterator[bytes]) -> None:
        self.status, self.headers, self._request = response.status_code, response.headers, response.request
        # Some servers keep a connection open with blank lines before their JSON.
        self._first = next((chunk.lstrip() for chunk in chunks if chunk.strip()), b"")
        self._chunks = itertools.chain([self._first], chunks)

    @property
    def is_stream(self) -> bool:
        """Whether the body is an event stream. Its first bytes count too, since servers mislabel the content type."""
        is_labelled = EVENT_STREAM in self.headers.get("content-type", "").lower()
        return self._first.startswith((b"data:", b"event:")) or (is_labelled and self._first[:1] not in (b"{", b"["))

    def text(self) -> str:
        content = bytearray()
        for chunk in self._chunks:
            content += chunk
            if len(content) > MAX_BODY_BYTES:
                raise OverLimit(SIZE_LIMIT)
        return content.decode("utf-8-sig", "replace")

    def events(self) -> Iterator[str]:
        """Yields the data of each server-sent event."""
        content = itertools.chain(self._chunks, [b"\n\n"])  # some servers leave their last event unended
        stream = httpx2.Response(200, headers={"content-type": EVENT_STREAM}, content=content, request=self._request)
        return (data for event in httpx2.EventSource(stream, MAX_BODY_BYTES) if (data := event.data.strip()))


class _Sockets:
    """One request's sockets, which another thread can cut while a read waits on them."""

    def __init__(self) -> None:
        self._copies: list[socket.socket] = []
        self._lock = threading.Lock()
        self.is_cut = False

    def trace(self, step: str, details: Mapping[str, Any]) -> None:
        """Sets keepalive from httpx2's trace hook, since a transport with socket options would ignore proxies."""
        if step.endswith("connect_tcp.complete"):
            copy = details["return_value"].get_extra_info("socket").dup()  # TLS detaches the original
            with self._lock:
                self._copies.append(copy)
            copy.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in KEEPALIVE.keys() & vars(socket):
                with contextlib.suppress(OSError):  # some sandboxes lack one of these options
                    copy.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), KEEPALIVE[name])
            if self.is_cut:
                self.cut()

    def cut(self) -> None:
        with self._lock:
            self.is_cut = True
            for copy in self._copies:
                with contextlib.suppress(OSError):
                    copy.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            while self._copies:
                self._copies.pop().close()


class Connection:
    """A thread-safe HTTP client for one endpoint. It raises httpx2's errors, and `OverLimit`."""

    def __init__(self, address: str, headers: Mapping[str, str]) -> None:
        self._open: set[_Sockets] = set()
        try:
            self._url = httpx2.URL(address)
            # Each request connects afresh, so that it can be cut alone. That costs little beside a reply.
            self._client = httpx2.Client(limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0))
        except (httpx2.InvalidURL, ValueError, ImportError, OSError) as error:
            raise SetupError(
                f"Cannot set up a connection ({type(error).__name__}). Check the endpoint's address, and any proxy "
                "or certificate file that the environment names."
            ) from None
        self._client.headers.update({"Content-Type": "application/json", "User-Agent": "kernelkiln"})
        for name, value in headers.items():
            self._client.headers[name] = value

    @contextlib.contextmanager
    def request(self, path: str, body: object, idle_seconds: float, total_seconds: float) -> Iterator[HttpResponse]:
        """Sends a POST, or a GET if there is no body. `path` goes between the address's own path and its query."""
        own_path, mark, query = self._url.raw_path.partition(b"?")
        sockets = _Sockets()
        request = self._client.build_request(
            "GET" if body is None else "POST",
            self._url.copy_with(raw_path=own_path.rstrip(b"/") + f"/{path}".encode() + mark + query),
            content=None if body is None else json.dumps(body),
            timeout=httpx2.Timeout(idle_seconds, connect=CONNECT_SECONDS),
            extensions={"trace": sockets.trace},
        )
        timer = threading.Timer(total_seconds, sockets.cut)
        timer.daemon = True
        self._open.add(sockets)
        timer.start()
        try:
            with contextlib.closing(self._send(request)) as response:
                yield HttpResponse(response, _until_cut(response, sockets))
        except httpx2.RequestError:
            if sockets.is_cut:
                raise OverLimit(TIME_LIMIT) from None
            raise
        finally:
            timer.cancel()
            sockets.close()
            self._open.discard(sockets)

    def close(self) -> None:
        """Closes the client and cuts the requests in flight, so that the server stops generating."""
        for sockets in list(self._open):
            sockets.cut()
        self._client.close()

    def _send(self, request: httpx2.Request) -> httpx2.Response:
        response = self._client.send(request, stream=True)
        for _ in range(MAX_REDIRECTS):
            target = response.next_request if response.status_code in REPEATING_REDIRECTS else None
            if not (target and _is_same_server(response.url, target.url)):
                break
            response.close()
            response = self._client.send(target, stream=True)
        return response


def _until_cut(response: httpx2.Response, sockets: _Sockets) -> Iterator[bytes]:
    """Yields a body's chunks, and raises after a cut, which would look like the end of a body with no length."""
    yield from itertools.takewhile(lambda _: not sockets.is_cut, response.iter_bytes())
    if sockets.is_cut:
        raise OverLimit(TIME_LIMIT)


def _is_same_server(url: httpx2.URL, target: httpx2.URL) -> bool:
    """Says whether a redirect stays on the server. An upgrade to HTTPS between the default ports (None) counts."""
    is_upgrade = target.scheme == "https" and url.port is None
    return (url.host, url.port) == (target.host, target.port) and (url.scheme == target.scheme or is_upgrade)
