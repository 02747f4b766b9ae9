import os
import resource
import shutil
import subprocess
import sys

import pytest
from browsers import unpacked
from staged_runs import mixed_run, staged

from kernelkiln import InputError
from kernelkiln.cli import show
from kernelkiln.records import Settings
from kernelkiln.runs.storage.reader import open_leaderboard
from kernelkiln.runs.views.web import views

START = """<!doctype html>
<html lang="en">
{}<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src &#39;none&#39;">
<title>{}</title>
"""
# The pages that released versions wrote start like these.
EARLIER_PAGES = (START.format("<head>\n", "h200 · kernelkiln"), START.format("", "kernelkiln: h200"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return mixed_run(tmp_path_factory.mktemp("mixed"))


def is_a_page(file):
    return file.read_text().rstrip().endswith("</html>") and "<h1>Overview" in file.read_text()


@pytest.mark.parametrize("text", ["", "my notes", "<!doctype html>\n<title>Notes · kernelkiln</title>"])
def test_another_file_is_replaced_only_when_asked(run, tmp_path, text):
    (file := tmp_path / "notes.html").write_text(text)
    with pytest.raises(InputError, match="add --overwrite"):
        show.command(run, "level", html=file)
    assert file.read_text() == text
    show.command(run, "level", html=file, overwrite=True)
    assert is_a_page(file) and list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("text", [*EARLIER_PAGES, EARLIER_PAGES[0].replace("\n", "\r\n")])
def test_an_earlier_page_is_replaced_and_stays_private(run, tmp_path, text):
    (file := tmp_path / "page.html").write_bytes(text.encode())
    file.chmod(0o600)
    for task in ("level", "leading"):
        show.command(run, task, html=file)
        assert f'data-start="task-{task}"' in file.read_text() and file.stat().st_mode & 0o777 == 0o600


def test_a_link_is_followed_only_to_a_page(run, tmp_path):
    (link := tmp_path / "link.html").symlink_to(target := tmp_path / "target")
    with pytest.raises(InputError, match="add --overwrite"):
        show.command(run, "level", html=link)
    target.write_text(EARLIER_PAGES[0])
    show.command(run, "level", html=link)
    assert link.is_symlink() and is_a_page(target)
    target.write_text("my notes")
    show.command(run, "level", html=link, overwrite=True)
    assert is_a_page(link) and target.read_text() == "my notes"


def test_a_page_never_overwrites_a_run_by_any_name(run, tmp_path):
    copy = shutil.copy(run / "run.sqlite", tmp_path / "kept.db")
    with pytest.raises(InputError, match="is a run"):
        show.command(run, html=copy, overwrite=True)
    assert len(open_leaderboard(copy).entries) == 12
    with pytest.raises(InputError, match="--overwrite needs --html"):
        show.command(run, overwrite=True)


def test_a_failed_write_leaves_the_earlier_page_and_no_temporary_file(run, tmp_path):
    (file := tmp_path / "page.html").write_text(EARLIER_PAGES[0])
    failed = subprocess.run(
        [sys.executable, "-B", "-m", "kernelkiln", "show", run, "level", "--html", file],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
        capture_output=True,
        text=True,
    )
    assert failed.returncode and "Cannot write" in failed.stderr
    assert file.read_text() == EARLIER_PAGES[0] and list(tmp_path.iterdir()) == [file]


def test_a_pipe_gets_the_page_and_stays_a_pipe(run, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with (tmp_path / "copy").open("w") as copy, subprocess.Popen(["cat", pipe], stdout=copy):
        show.command(run, "level", html=pipe)
    assert pipe.is_fifo() and is_a_page(tmp_path / "copy")


@pytest.mark.parametrize("task", [None, "fast"])
def test_a_page_contains_no_local_path(tmp_path, monkeypatch, task):
    monkeypatch.setitem(views._templates().globals, "MAX_ROWS", 2)
    with staged(mixed_run(tmp_path / "private-folder/run")) as builder:
        builder.store.set_settings(Settings(batch=True))
    show.command(tmp_path / "private-folder/run", task, html=tmp_path / "page.html")
    text = unpacked((tmp_path / "page.html").read_text())
    assert "private-folder" not in text and ("--serve" if task else "RUN/requests.jsonl") in text
