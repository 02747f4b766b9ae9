import json
import shlex

import pytest
from browsers import downloaded, fact
from playwright.sync_api import expect
from samples import CHECKOUT, TRAINING_RUN, TUNED_RUN

from kernelkiln import open_run
from kernelkiln.tasks.task_reader import read_task

pytestmark = pytest.mark.browser


def test_from_the_overview_to_a_task_a_kernel_and_its_downloads(view):
    task, page = open_run(TRAINING_RUN).task("softmax"), view(TRAINING_RUN)
    expect(fact(page, "Geometric mean")).to_contain_text("1.17")
    page.get_by_role("link", name="softmax").click()
    expect(page.locator("#ranking tbody tr")).to_have_count(13)
    expect(page.locator(".history .reference:is(.eager, .compile, .floor)")).to_have_count(3)
    page.locator(".tree .node.winner").click()
    expect(page.locator("h1")).to_have_text("softmax #8")
    expect(fact(page, "Over eager")).to_contain_text("2.02")
    expect(fact(page, "Reproduce")).to_contain_text("kernelkiln eval RUN 8 --gpu H200 --sanitize")
    expect(page.locator(".code .kt").first).to_be_visible()
    for tab, words in (("Diff from #5", "+++ attempt-8/kernel.cu"), ("Prompt", "System"), ("Reply", "Idea:")):
        page.get_by_role("tab", name=tab).click()
        expect(page.get_by_role("tabpanel")).to_contain_text(words)

    assert dict(downloaded(page, label) for label in ("CUDA", "Launcher")) == task.winner.kernel.files
    assert downloaded(page, "PyTorch") == ("task.py", task.task.source)
    assert json.loads(downloaded(page, "Evaluation")[1])["speedup"] == task.winner.speedup
    assert json.loads(downloaded(page, "Profile")[1])["shapes"][0]["launches"]
    page.get_by_role("link", name="#5", exact=True).first.click()
    expect(page.locator("h1")).to_have_text("softmax #5")
    assert json.loads(downloaded(page, "Profile")[1])["nsight_compute"]["findings"]["large"]
    page.go_back()
    page.go_back()
    expect(page.locator("h1")).to_have_text("softmax")


def test_the_downloads_are_judged_as_in_the_run_by_the_command_shown(tuned_run, command, tmp_path):
    page, run = tuned_run("attempt-89"), TUNED_RUN
    expect(page.locator("h1")).to_have_text("groupnorm_silu #89")
    for label in page.locator("[download]").all_inner_texts():
        name, text = downloaded(page, label)
        (tmp_path / name).write_text(text)
        assert str(CHECKOUT) not in text + page.content()
    stored = open_run(run).task("groupnorm_silu").task
    assert read_task(tmp_path) == stored.model_copy(update={"name": tmp_path.name})
    words = shlex.split(page.locator(".command code").first.inner_text())
    assert words[:4] == ["kernelkiln", "eval", "task.py", "kernel.cu"]
    again, original = command(*words[1:], "--json"), command("eval", run, 89, "--json")
    names = {"task": "task.py", "kernel": "kernel.cu"}
    assert again.status == 0 and json.loads(again.out) == json.loads(original.out) | names
