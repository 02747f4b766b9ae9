import pytest
from browsers import serving, task_names
from playwright.sync_api import expect
from samples import TUNED_RUN
from staged_runs import mixed_run

from kernelkiln import open_run
from kernelkiln.cli import show
from kernelkiln.runs.views.web import html_file

pytestmark = pytest.mark.browser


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
    expect(page.locator(".status-line .badge")).to_have_text(["leads, and has not won yet", "recorded", "unconfirmed"])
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


def test_a_kernel_that_the_file_left_out_says_so(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(html_file, "MAX_KERNELS", 1)
    show.command(mixed_run(tmp_path), "fast", html=tmp_path / "page.html")
    page = visit((tmp_path / "page.html").as_uri())
    page.locator("#ranking").get_by_role("link", name="#4").click()
    expect(page.locator("h1")).to_have_text("Not in this file")
    expect(page.locator("main .notice")).to_contain_text("5 of 6 attempts")


def test_a_link_opens_a_view_at_its_top_and_back_returns_to_the_place(view, tmp_path):
    def arrives(title, top):
        expect(page.locator("h1")).to_have_text(title)
        page.wait_for_function("top => scrollY === top", arg=top)

    def follow(address, top):
        page.evaluate("top => scrollTo(0, top)", top)
        page.locator(f"a[href='{address}']:not(svg a)").first.dispatch_event("click")

    page = view(mixed_run(tmp_path / "run"))
    page.set_viewport_size({"width": 900, "height": 300})
    follow("#task-fast", 200)
    arrives("fast", 0)
    follow("#attempt-3", 500)
    arrives("fast #3", 0)
    follow("#task-fast", 400)
    arrives("fast", 0)
    for step, title, top in [(-1, "fast #3", 400), (-1, "fast", 500), (-1, "Overview", 200), (1, "fast", 500)]:
        page.evaluate("step => history.go(step)", step)
        arrives(title, top)
    follow("#attempt-3", 0)
    arrives("fast #3", 0)
    follow("#attempt-3", 400)
    arrives("fast #3", 0)


def test_a_filter_without_a_match_and_an_unknown_address_say_so(view, tmp_path):
    page = view(mixed_run(tmp_path / "run"))
    for things, title in (("tasks", "Overview"), ("kernels", "fast")):
        expect(page.locator("h1")).to_have_text(title)
        sentence = page.get_by_text(f"No {things} match this filter.")
        page.get_by_role("searchbox").fill("no such words")
        expect(sentence).to_be_visible()
        page.get_by_role("searchbox").fill("")
        expect(sentence).to_be_hidden()
        page.evaluate("location.hash = 'task-fast'")
    page.evaluate("location.hash = 'tsak-fast'")
    expect(page.locator("main .notice")).to_contain_text("Views have addresses such as #overview")


@pytest.mark.parametrize(("key", "name"), [("overview", "huber"), ("task-groupnorm_silu", "#89")])
def test_a_phone_keeps_each_rows_name_while_its_table_scrolls(visit, key, name):
    with serving(TUNED_RUN) as server:
        page = visit(f"{server.url}#{key}")
        page.set_viewport_size({"width": 360, "height": 700})
        if key != "overview":  # which is shown first, and has such a link too
            expect(page.locator("h1")).to_contain_text(key.removeprefix("task-"))
        link = page.locator(".sortable").get_by_role("link", name=name, exact=True).first
        link.scroll_into_view_if_needed()
        assert page.locator(".scroll:has(.sortable)").evaluate("box => (box.scrollLeft = 400, box.scrollLeft)") == 400
        expect(link).to_be_in_viewport(ratio=1)
        page.close()
