"""Serves a run's views to this machine alone, each read afresh."""

import contextlib
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

from kernelkiln.errors import InputError, KilnError, SetupError
from kernelkiln.runs.reader import Reader
from kernelkiln.runs.store import run_file
from kernelkiln.runs.web import views

LOCAL_NAMES = ("127.0.0.1", "localhost")
VIEW_ROUTE = "/view/"
# Some file systems keep times this coarsely, so two commits within it can leave the same one.
SETTLING_SECONDS = 2
HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY"}


def run_server(path: Path, port: int = 0) -> ThreadingHTTPServer:
    """Port 0 is any free one."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            # A web page can point its own name at 127.0.0.1; the Host header gives that away.
            if self.headers.get("Host", "").partition(":")[0].lower() not in LOCAL_NAMES:
                return self.send_error(HTTPStatus.FORBIDDEN)
            route = self.path.partition("?")[0]
            try:
                text = _answer(path, route)
            except (KilnError, OSError) as error:
                return self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, explain=str(error))
            if text is None:
                return self.send_error(HTTPStatus.NOT_FOUND)
            content = text.encode(errors="backslashreplace")
            self.send_response(HTTPStatus.OK)
            # Only the page carries the policy that a fragment is safe under.
            self.send_header("Content-Type", f"text/{'html' if route == '/' else 'plain'}; charset=utf-8")
            for name, value in {**HEADERS, "Content-Length": str(len(content))}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        def handle(self) -> None:
            with contextlib.suppress(ConnectionError):  # the reader closed the tab
                super().handle()

        def log_message(self, format: str, *args: object) -> None:
            pass

    try:
        return ThreadingHTTPServer(("127.0.0.1", port), Handler)
    except OSError as error:
        raise SetupError(f"Cannot listen on port {port}: {error.strerror}. Give another --port, or none.") from None


def _answer(path: Path, route: str) -> str | None:
    if route == "/version":
        return _version(path)
    if route == "/":
        version = _version(path)
        with Reader(path) as reader:
            board = reader.board()
        return views.page(board.name, views.overview(board), version)
    return _view(path, unquote(route.removeprefix(VIEW_ROUTE))) if route.startswith(VIEW_ROUTE) else None


def _view(path: Path, key: str) -> str:
    with Reader(path) as reader:
        try:
            if key.startswith(views.TASK):
                board = reader.board(name := key.removeprefix(views.TASK))
                return views.task_view(reader, board, board.tasks[name])
            if key.startswith(views.ATTEMPT):
                reader.task_of(number := key.removeprefix(views.ATTEMPT))
                return views.kernel_view(reader.dossier(int(number)))
            return views.overview(reader.board())
        except InputError as error:
            return views.message_view("Nothing to show", str(error))


def _version(path: Path) -> str:
    """It opens nothing: closing the file would drop the locks that SQLite holds for other threads."""
    found = run_file(path).stat()
    is_settled = abs(time.time() - found.st_mtime) > SETTLING_SECONDS
    return f"{found.st_ino}-{found.st_size}-{found.st_mtime_ns}-{is_settled:d}"
