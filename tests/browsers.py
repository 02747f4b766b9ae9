"""Opens a real browser from PATH, kept off the network, and serves a run to it."""

import base64
import contextlib
import gzip
import re
import shutil
import threading

from kernelkiln.runs.views.web.server import run_server

NAMES = ("chromium", "chromium-browser", "google-chrome")
PATIENCE_SECONDS = 30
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
def serving(folder, port=0):
    with run_server(folder, port) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def downloaded(page, label):
    with page.expect_download() as waiting:
        page.get_by_role("group", name="Downloads").get_by_role("link", name=label).click()
    return waiting.value.suggested_filename, waiting.value.path().read_bytes().decode()


def fact(page, name):
    return page.locator(f"dt:text-is('{name}') + dd")


def task_names(page):
    return page.locator("#tasks tbody tr:visible .name a")


def unpacked(page):
    """Returns an offline page's HTML with each compressed view decompressed in place."""
    return re.sub(r"(?<=>)H4sI[\w+/=]+", lambda view: gzip.decompress(base64.b64decode(view[0])).decode(), page)
