"""Starts one browser for each test file, and provides ways to open a run in it."""

import contextlib
import subprocess
import sys

import pytest
from browsers import PATIENCE_SECONDS, open_browser, serving
from samples import TUNED_RUN

from kernelkiln.cli import show


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect

    expect.set_options(timeout=1000 * PATIENCE_SECONDS)
    with open_browser() as browser:
        yield browser


@pytest.fixture(scope="module")
def tuned_run_page(browser):
    with serving(TUNED_RUN) as server, contextlib.closing(browser.new_page()) as page:
        page.goto(server.url)
        yield page


@pytest.fixture
def tuned_run(tuned_run_page):
    """Goes to a view of tests/data/tuned-run, in a page that the file's tests share."""

    def go(key):
        tuned_run_page.evaluate("key => location.hash = key", key)
        return tuned_run_page

    return go


@pytest.fixture
def visit(browser):
    """Opens an address. The test fails on any console message, page error, dialog or request to anywhere else."""
    faults = []
    with contextlib.closing(browser.new_context()) as context:

        def visit(address):
            def allow_only_this_address(route):
                if route.request.url.startswith(address.partition("#")[0]):
                    return route.continue_()
                faults.append(route.request.url)
                return route.abort()

            page = context.new_page()
            page.route("**/*", allow_only_this_address)
            for event in ("console", "pageerror", "dialog"):
                page.on(event, lambda fault: faults.append(str(fault)))
            page.goto(address)
            return page

        visit.faults, visit.close = faults, context.close
        yield visit
    assert not faults


@pytest.fixture(params=["file", "served"])
def view(request, visit, tmp_path):
    """Opens a run in each way that `show` offers."""
    with contextlib.ExitStack() as stack:

        def view(folder, item=None):
            if request.param == "file":
                show.command(folder, item, html=tmp_path / "page.html")
                return visit((tmp_path / "page.html").as_uri())
            arguments = [sys.executable, "-m", "kernelkiln", "show", folder, *filter(None, [item]), "--serve"]
            server = stack.enter_context(subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True))
            stack.callback(server.terminate)
            stack.callback(visit.close)
            return visit(server.stdout.readline().strip())

        yield view
