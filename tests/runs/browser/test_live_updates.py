import contextlib
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Semaphore

import pytest
from browsers import PATIENCE_SECONDS, fact, serving, task_names
from playwright.sync_api import expect
from scripted_pool import replies
from staged_runs import mixed_run, staged, timed, won

pytestmark = pytest.mark.browser


HOLDS_THE_RUN = """
import sys, pathlib
from kernelkiln.runs.storage.store import write_run
with write_run(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


@contextlib.contextmanager
def started(*arguments):
    """Starts a Python process, and yields it with the first line that it prints."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *arguments], text=True, **pipes) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


def test_the_page_follows_a_run_in_progress(visit, search, endpoint, tmp_path):
    asked, allowed, answers = Semaphore(0), Semaphore(0), replies(50, 25)

    def answer(_):
        asked.release()
        allowed.acquire(timeout=PATIENCE_SECONDS)
        return answers.pop(0)

    endpoint.improvise = answer
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(search, attempts=2)
        assert asked.acquire(timeout=PATIENCE_SECONDS)
        with serving(tmp_path / "run") as server:
            page = visit(server.url)
            expect(page.locator("#tasks")).to_contain_text("1 needs reply")
            page.get_by_role("searchbox").fill("rel")
            allowed.release()
            expect(page.locator("#tasks .strong")).to_contain_text("2.00")
            expect(page.get_by_role("searchbox")).to_be_focused()
            expect(page.get_by_role("searchbox")).to_have_value("rel")
            page.get_by_role("link", name="relu").click()
            expect(page.locator("#ranking")).to_contain_text("needs reply")
            allowed.release()
            expect(fact(page, "Over fastest PyTorch")).to_contain_text("4.00")
            page.close()
        assert running.result().task("relu").winner.id == 2


def test_a_selection_pauses_the_page_and_it_says_so(visit, tmp_path):
    with serving(mixed_run(tmp_path)) as server:
        page = visit(f"{server.url}#task-fast")
        expect(page.locator("h1")).to_have_text("fast")
        page.locator("h1").select_text()
        expect(page.locator("#state")).to_have_text("Paused while you select")
        with staged(tmp_path) as builder:
            builder.attempt("fast", timed(1))
        page.evaluate("getSelection().removeAllRanges()")
        expect(page.locator("main .notice")).to_contain_text("#13 is faster, at 10.00")
        expect(page.locator("#state")).to_have_text("Not running")
        page.close()


def test_the_page_says_when_it_cannot_follow_and_then_catches_up(visit, tmp_path):
    with serving(mixed_run(tmp_path)) as server:
        page = visit(server.url)
        moved = (tmp_path / "run.sqlite").rename(tmp_path / "moved")
        expect(page.locator("#state")).to_have_text("Cannot read the run")
        expect(page.get_by_role("alert")).to_contain_text("There is no run at")
        moved.rename(tmp_path / "run.sqlite")
        with staged(tmp_path) as builder:
            builder.attempt("later", won(1))
        expect(task_names(page).last).to_have_text("later")
        expect(page.locator("#state")).to_have_text("Not running")
        page.close()
    assert all("503" in fault for fault in visit.faults)
    visit.faults.clear()


def test_the_page_says_when_the_run_has_been_killed_and_how_to_go_on(visit, tmp_path):
    with staged(tmp_path) as builder:
        builder.attempt("t")
    with started("-c", HOLDS_THE_RUN, tmp_path) as (writer, _), serving(tmp_path) as server:
        page = visit(server.url)
        expect(page.locator("#state")).to_have_text("Following the run")
        expect(page.locator("#next")).to_have_count(0)
        writer.kill()
        expect(page.locator("#state")).to_have_text("Not running")
        expect(page.locator("#next")).to_contain_text("No command is working on this run")
        expect(page.locator("#next")).to_contain_text(f"built and judged. To go on: kernelkiln run --out {tmp_path}")
        page.close()


def test_a_suspended_or_stopped_server_gets_a_notice_in_view(visit, tmp_path):
    with started("-m", "kernelkiln", "show", mixed_run(tmp_path), "fast", "--serve") as (server, address):
        page = visit(address)
        expect(page.locator("h1")).to_have_text("fast")
        notice, link = page.get_by_role("alert"), page.locator(".causes a")
        link.scroll_into_view_if_needed()
        server.send_signal(signal.SIGSTOP)
        expect(notice).to_contain_text("The server does not answer")
        server.send_signal(signal.SIGCONT)
        expect(notice).to_be_hidden()
        server.kill()
        server.wait()
        link.click()
        expect(notice).to_contain_text("The figures here are old")
        expect(notice).to_be_in_viewport(ratio=1)
        expect(page.locator("#state")).not_to_be_in_viewport()
        page.close()
    assert all("net::ERR_" in fault for fault in visit.faults)
    visit.faults.clear()


def test_a_tab_left_open_shows_nothing_of_the_next_run_on_its_port(visit, tmp_path):
    with staged(tmp_path / "second") as builder:
        builder.attempt("fast", won(1), idea="Of the second run.")
    with serving(mixed_run(tmp_path / "first")) as first:
        page = visit(first.url)
    with serving(tmp_path / "second", first.server_port) as second:
        page.get_by_role("link", name="fast", exact=True).click()
        expect(page.get_by_role("alert")).to_contain_text("Another server now has this port")
        expect(page.locator(".run-name")).to_have_text("first")
        expect(task_names(page)).to_have_count(5)
        assert "Of the second run." not in page.content() and not page.context.cookies()
        page.close()
        expect((page := visit(second.url)).locator(".run-name")).to_have_text("second")
        page.close()
    assert all("403" in fault or "net::ERR_" in fault for fault in visit.faults)
    visit.faults.clear()


def test_an_update_keeps_the_keyboards_focus(visit, tmp_path):
    with serving(mixed_run(tmp_path)) as server:
        page = visit(f"{server.url}#task-fast")
        rows = page.locator("#ranking tbody tr")
        expect(rows).to_have_count(6)
        controls = (rows.get_by_role("link", name="#4"), page.get_by_role("button", name="Speedup"))
        for count, control in enumerate((*controls, page.locator(".brand")), 7):
            control.focus()
            with staged(tmp_path) as builder:
                builder.attempt("fast", timed(2.51))
            expect(rows).to_have_count(count)
            expect(control).to_be_focused()
        page.close()
