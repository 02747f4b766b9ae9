import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Semaphore

import pytest
from browsers import open_browser, serving
from playwright.sync_api import expect
from samples import TRAINING_RUN
from scripted_pool import replies
from staged_runs import WORDS, mixed_run, staged, timed, won, wordy_run

from kernelkiln import open_run
from kernelkiln.cli import show
from kernelkiln.runs.terminal import plain
from kernelkiln.runs.web import page as page_file

pytestmark = pytest.mark.browser
PATIENCE_SECONDS = 30
expect.set_options(timeout=1000 * PATIENCE_SECONDS)


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens an address. The test fails on any console message, page error, dialog or request to anywhere else."""
    faults = []
    with contextlib.closing(browser.new_context()) as context:

        def visit(address):
            def screen(route):
                if route.request.url.startswith(address.partition("#")[0]):
                    return route.continue_()
                faults.append(route.request.url)
                return route.abort()

            page = context.new_page()
            page.route("**/*", screen)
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

        def view(folder, part=None):
            if request.param == "file":
                show.command(folder, part, html=tmp_path / "page.html")
                return visit((tmp_path / "page.html").as_uri())
            words = [sys.executable, "-m", "kernelkiln", "show", folder, *filter(None, [part]), "--serve"]
            server = stack.enter_context(subprocess.Popen(words, stdout=subprocess.PIPE, text=True))
            stack.callback(server.terminate)
            stack.callback(visit.close)
            return visit(server.stdout.readline().strip())

        yield view


def downloaded(page, label):
    with page.expect_download() as waiting:
        page.get_by_role("group", name="Downloads").get_by_role("link", name=label).click()
    return waiting.value.suggested_filename, waiting.value.path().read_bytes().decode()


def fact(page, name):
    return page.locator(f"dt:text-is('{name}') + dd")


def task_names(page):
    return page.locator("#tasks tbody tr:visible .name a")


def test_from_the_overview_to_a_task_a_kernel_and_its_downloads(view):
    part, page = open_run(TRAINING_RUN).task("softmax"), view(TRAINING_RUN)
    expect(fact(page, "Geometric mean")).to_contain_text("1.17")
    page.get_by_role("link", name="softmax").click()
    expect(page.locator("#ranking tbody tr")).to_have_count(13)
    expect(page.locator(".history .level:is(.eager, .compile, .floor)")).to_have_count(3)
    page.locator(".tree .knot.won").click()
    expect(page.locator("h1")).to_have_text("softmax #8")
    expect(fact(page, "Over eager")).to_contain_text("2.02")
    expect(fact(page, "Reproduce")).to_contain_text(f"kernelkiln eval {TRAINING_RUN} 8 --sanitize")
    expect(page.locator(".code .kt").first).to_be_visible()
    for tab, words in (("Diff from #5", "+++ attempt-8/kernel.cu"), ("Prompt", "System"), ("Reply", "Idea:")):
        page.get_by_role("tab", name=tab).click()
        expect(page.get_by_role("tabpanel")).to_contain_text(words)

    assert dict(downloaded(page, label) for label in ("CUDA", "Launcher")) == part.winner.kernel.files
    assert downloaded(page, "PyTorch") == ("task.py", part.task.source)
    assert json.loads(downloaded(page, "Evaluation")[1])["speedup"] == part.winner.speedup
    assert json.loads(downloaded(page, "Profile")[1])["shapes"][0]["launches"]
    page.get_by_role("link", name="#5", exact=True).first.click()
    expect(page.locator("h1")).to_have_text("softmax #5")
    assert json.loads(downloaded(page, "Profile")[1])["nsight_compute"]["findings"]["large"]
    page.go_back()
    page.go_back()
    expect(page.locator("h1")).to_have_text("softmax")


def test_sorting_and_filtering_outlive_a_visit_to_a_task(view, tmp_path):
    page = view(mixed_run(tmp_path / "run"))
    page.get_by_role("button", name="Speedup").click()
    expect(task_names(page)).to_have_text(["fast", "leading", "level", "failing", "broken"])
    page.get_by_role("button", name="Speedup").click()
    expect(task_names(page)).to_have_text(["level", "leading", "fast", "failing", "broken"])
    page.get_by_role("combobox").select_option("No winner")
    page.get_by_role("searchbox").fill("ING")
    expect(task_names(page)).to_have_text(["leading", "failing"])
    page.get_by_role("link", name="leading").click()
    expect(page.locator(".standing .badge")).to_have_text(["leads, and has not won yet", "recorded", "unconfirmed"])
    page.go_back()
    expect(task_names(page)).to_have_text(["leading", "failing"])


def test_a_page_opens_at_the_attempt_that_was_named(view, tmp_path):
    expect(view(mixed_run(tmp_path / "run"), "3").locator("h1")).to_have_text("fast #3")


def test_every_state_has_a_view_that_fits_a_phone(view, tmp_path):
    page = view(mixed_run(tmp_path / "run"))
    page.set_viewport_size({"width": 360, "height": 700})
    run = open_run(tmp_path / "run")
    titles = {f"attempt-{found.id}": f"{found.task} #{found.id}" for found in run.attempts}
    for key, title in (titles | {f"task-{name}": name for name in run.tasks} | {"overview": "Overview"}).items():
        page.evaluate("key => location.hash = key", key)
        expect(page.locator("h1")).to_have_text(title)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert "None" not in page.locator("main").inner_text()


def test_a_models_words_stay_text(view, tmp_path):
    def is_inert():
        return not page.locator("main :is(script, img)").count() and "\u202e" not in page.content()

    page = view(wordy_run(tmp_path / "run"))
    assert is_inert()
    task_names(page).first.click()
    expect(page.locator("h1")).to_have_text(plain(WORDS))
    assert is_inert()
    page.locator("#ranking").get_by_role("link", name="#2").click()
    expect(page.locator("blockquote")).to_contain_text(plain(WORDS))
    assert is_inert() and downloaded(page, "Launcher") == ("model.py", WORDS)


def test_a_kernel_that_the_file_left_out_says_so(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(page_file, "MAX_KERNELS", 1)
    show.command(mixed_run(tmp_path), "fast", html=tmp_path / "page.html")
    page = visit((tmp_path / "page.html").as_uri())
    page.locator("#ranking").get_by_role("link", name="#4").click()
    expect(page.locator("h1")).to_have_text("Not in this file")
    expect(page.locator("main .notice")).to_contain_text("5 of 6 attempts")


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
            page = visit(f"http://127.0.0.1:{server.server_port}/")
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
        page = visit(f"http://127.0.0.1:{server.server_port}/#task-fast")
        expect(page.locator("h1")).to_have_text("fast")
        page.locator("h1").select_text()
        expect(page.locator("#state")).to_have_text("Paused while you select")
        with staged(tmp_path) as stage:
            stage.attempt("fast", timed(1))
        page.evaluate("getSelection().removeAllRanges()")
        expect(page.locator("main .notice")).to_contain_text("#13 is faster, at 10.00")
        expect(page.locator("#state")).to_have_text("Following the run")
        page.close()


def test_the_page_says_when_it_cannot_follow_and_then_catches_up(visit, tmp_path):
    with serving(mixed_run(tmp_path)) as server:
        page = visit(f"http://127.0.0.1:{server.server_port}/")
        moved = (tmp_path / "run.sqlite").rename(tmp_path / "moved")
        expect(page.locator("#state")).to_have_text("Cannot read the run")
        moved.rename(tmp_path / "run.sqlite")
        with staged(tmp_path) as stage:
            stage.attempt("later", won(1))
        expect(task_names(page).last).to_have_text("later")
        expect(page.locator("#state")).to_have_text("Following the run")
        page.close()
    assert all("503" in fault for fault in visit.faults)
    visit.faults.clear()
