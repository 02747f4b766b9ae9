"""Serves a run's views on 127.0.0.1 to clients that have the server's token, reading the run for each request."""

import contextlib
import secrets
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

from markupsafe import Markup

from kernelkiln.errors import InputError, KilnError, SetupError
from kernelkiln.runs.storage.reader import Reader
from kernelkiln.runs.storage.store import run_file
from kernelkiln.runs.storage.writer_lock import is_idle
from kernelkiln.runs.views.web import views

LOCAL_NAMES = ("127.0.0.1", "localhost")
VIEW_ROUTE = "view/"
TOKEN_BYTES = 16
# Some file systems store modification times this coarsely, so two commits this close can have the same one.
SETTLING_SECONDS = 2
HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
# This header is sent only for the right token, so a page can tell when another server has taken the port.
ACCEPTED_HEADER = "Kernelkiln-Token-Accepted"
NEEDS_TOKEN = "Open the whole address that kernelkiln show --serve printed. It changes each time the server starts."


class RunServer(ThreadingHTTPServer):
    """Serves only paths that start with its token. A cookie would also be sent to the host's other ports."""

    def __init__(self, path: Path, port: int) -> None:
        self.run_path, self.token = path, secrets.token_hex(TOKEN_BYTES)
        super().__init__(("127.0.0.1", port), _Handler)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}/{self.token}/"


class _Handler(BaseHTTPRequestHandler):
    server: RunServer

    def do_GET(self) -> None:
        # A web page can point its own name at 127.0.0.1; the Host header gives that away.
        is_local = self.headers.get("Host", "").partition(":")[0].lower() in LOCAL_NAMES
        token, slash, route = self.path.partition("?")[0].removeprefix("/").partition("/")
        if not (is_local and slash and secrets.compare_digest(token.encode(), self.server.token.encode())):
            return self._send(HTTPStatus.FORBIDDEN, NEEDS_TOKEN)
        try:
            text = _response_text(self.server.run_path, route)
        except (KilnError, OSError) as error:
            return self._send(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        if text is None:
            return self._send(HTTPStatus.NOT_FOUND, f"There is no such page. {NEEDS_TOKEN}")
        # Fragments go as plain text, since only the whole page carries the Content-Security-Policy.
        self._send(HTTPStatus.OK, text, "plain" if route else "html")

    def _send(self, status: HTTPStatus, text: str, subtype: str = "plain") -> None:
        content = text.encode(errors="backslashreplace")
        content_headers = {"Content-Type": f"text/{subtype}; charset=utf-8", "Content-Length": str(len(content))}
        self.send_response(status)
        for name, value in (HEADERS | content_headers).items():
            self.send_header(name, value)
        if status != HTTPStatus.FORBIDDEN:
            self.send_header(ACCEPTED_HEADER, "yes")
        self.end_headers()
        self.wfile.write(content)

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # the user closed the tab
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        """Logs nothing, since each request's path holds the token."""


def run_server(path: Path, port: int = 0) -> RunServer:
    """Creates the server. Port 0 means any free port."""
    try:
        return RunServer(path, port)
    except OSError as error:
        raise SetupError(f"Cannot listen on port {port}: {error.strerror}. Give another --port, or none.") from None


def _response_text(path: Path, route: str) -> str | None:
    if route == "version":
        return _version(path)
    if not route:
        version = _version(path)
        with Reader(path) as reader:
            return views.page(reader.name, _view(reader, views.OVERVIEW), version)
    if not route.startswith(VIEW_ROUTE):
        return None
    with Reader(path) as reader:
        return _view(reader, unquote(route.removeprefix(VIEW_ROUTE)))


def _view(reader: Reader, key: str) -> Markup:
    if key == views.OVERVIEW:
        return views.overview(reader, reader.leaderboard(), is_idle=is_idle(reader.folder))
    try:
        if key.startswith(views.TASK):
            run = reader.leaderboard(name := key.removeprefix(views.TASK))
            return views.task_view(reader, run, run.tasks[name])
        if key.startswith(views.ATTEMPT):
            reader.task_of(number := key.removeprefix(views.ATTEMPT))
            return views.kernel_view(reader.attempt_detail(int(number)))
    except InputError as error:
        return views.message_view("Nothing to show", str(error))
    return views.message_view("Nothing to show", f"There is no view at #{key}. {views.ADDRESSES}")


def _version(path: Path) -> str:
    """Returns a string that changes with the run. It avoids opening the file: closing it would drop SQLite's locks."""
    stat = (file := run_file(path)).stat()
    is_settled = abs(time.time() - stat.st_mtime) > SETTLING_SECONDS
    state = "idle" if is_idle(file.parent) else "live"
    return f"{state} {stat.st_ino}-{stat.st_size}-{stat.st_mtime_ns}-{is_settled:d}"
