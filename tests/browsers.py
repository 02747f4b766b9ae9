"""A real browser from PATH, kept off the network, and a run served to it."""

import contextlib
import shutil
import threading

from kernelkiln.runs.web.server import run_server

NAMES = ("chromium", "chromium-browser", "google-chrome")
QUIET = ("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic")


def browser_path():
    return next(filter(None, map(shutil.which, NAMES)), None)


@contextlib.contextmanager
def open_browser():
    from playwright.sync_api import sync_playwright  # the GPU tests run without it

    if not (path := browser_path()):
        raise SystemExit(f"This needs a browser on PATH: one of {', '.join(NAMES)}.")
    with (
        sync_playwright() as playwright,
        contextlib.closing(playwright.chromium.launch(executable_path=path, args=QUIET)) as browser,
    ):
        yield browser


@contextlib.contextmanager
def serving(folder):
    with run_server(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
