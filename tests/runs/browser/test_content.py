import re

import pytest
from browsers import downloaded, fact, serving, task_names
from playwright.sync_api import expect
from samples import TILE_RUN
from staged_runs import WORDS, refused, staged, wordy_run

from kernelkiln import open_run
from kernelkiln.runs.views.terminal import plain

pytestmark = pytest.mark.browser


def test_model_output_stays_text(view, tmp_path):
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


@pytest.mark.parametrize(("number", "faulty"), [(104, 85), (87, 102)])
def test_a_kernel_with_a_refused_ones_code_is_refused_and_unranked(tuned_run, number, faulty):
    page = tuned_run(f"attempt-{number}")
    expect(page.locator("pre.notice")).to_contain_text(f"Its kernel.cu is that of attempt {faulty}, which was refused")
    expect(page.locator(".status-line .badge").first).to_have_text("rejected")
    expect(page.locator(".status-line")).not_to_contain_text("Rank")
    expect(page.locator(".tiles")).to_have_count(0)
    expect(page.locator(".command code")).to_contain_text(["--sanitize", "--sanitize"])
    expect(fact(page, "Refused for").get_by_role("link")).to_have_text(f"#{faulty}")
    page.locator("pre.notice a").first.click()
    expect(page.locator("h1")).to_contain_text(f"#{faulty}")


def test_a_mean_speedup_says_what_it_is_a_mean_of(tuned_run):
    tile = fact(tuned_run("task-softmax_backward"), "Over fastest PyTorch")
    expect(tile).to_have_text(re.compile(r"1.05.mean of 0.99., 1.\d\d. and 1.\d\d.\s*$"))
    page = tuned_run("overview")
    expect(page.locator("#tasks th").nth(2)).to_have_text("At main shape")
    for task, mean in (("swiglu", "1.07"), ("rope", "1.08")):
        expect(page.locator(f"#tasks tr:has-text('{task}') td")).to_contain_text([task, mean, "1.00"])


def test_a_cause_of_failure_links_each_of_its_kernels_with_its_task(tuned_run):
    cause = tuned_run("overview").locator(".causes li", has_text="racecheck found a fault")
    expect(cause.get_by_role("link")).to_have_text(["groupnorm_silu #85", "linear_gelu #102"])


def test_a_sanitizers_report_has_plain_names_and_links_to_its_lines(tuned_run):
    page = tuned_run("attempt-102")
    expect(page.locator("h1")).to_have_text("linear_gelu #102")
    reason = page.locator("pre.notice")
    expect(reason).to_contain_text("at gemm_ragged<1001, 1027, 1023, 2, 8, 8, 1, 0> in kernel.cu:511")
    expect(reason).to_contain_text("[1884 hazards]")
    assert "_Z1" not in page.locator("main").inner_text()
    page.get_by_role("tab", name="model.py").click()
    reason.get_by_role("link", name="kernel.cu:511").click()
    line = page.get_by_role("tabpanel").locator(".line").nth(510)
    expect(line).to_be_in_viewport()
    expect(line).to_have_class("line marked")
    expect(page.locator(".marked")).to_have_count(3)


def test_tuned_values_are_shown_with_the_kernel_that_has_them(tuned_run):
    tuning = fact(page := tuned_run("attempt-89"), "Tuning")
    expect(tuning).to_contain_text("which #100 has. This kernel's code and figures are from before tuning.")
    expect(tuning).not_to_contain_text("load=0")
    tuning.get_by_role("link").click()
    expect(page.locator("blockquote")).to_contain_text("load=0 at large")


def test_tile_kernels_are_marked_in_the_overview_and_the_rankings(visit):
    run = open_run(TILE_RUN)
    with serving(TILE_RUN) as server:
        page = visit(server.url)
        marks = page.locator(".sortable .badge:text-is('Tile')")
        winners = sum(task.ranking[0].language == "tile" for task in run.tasks.values())
        expect(marks).to_have_count(winners)
        page.get_by_role("link", name="softmax", exact=True).click()
        expect(page.locator("h1")).to_have_text("softmax")
        kernels = sum(attempt.language == "tile" for attempt in run.task("softmax").attempts)
        expect(marks).to_have_count(kernels)
        assert winners and kernels
        page.close()


def test_a_run_that_waits_gives_its_counts_and_its_next_step(view, tmp_path):
    with staged(tmp_path / "run", None) as builder:
        for emulated in (True, False, False):
            builder.attempt("t", refused("needs_gpu", "It builds.", environment=None, emulated=emulated))
    page = view(tmp_path / "run")
    expect(page.locator("#tasks .outcome")).to_have_text("3 needs gpu 1 of 3 emulated")
    expect(page.locator("#next")).to_contain_text("3 kernels wait for a GPU.")
    folder = "RUN" if page.url.startswith("file:") else tmp_path / "run"
    expect(page.locator("#next code")).to_have_text(f"kernelkiln run --out {folder}")
