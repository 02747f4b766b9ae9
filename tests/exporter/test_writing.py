"""Exporting over an earlier export."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest
from exported import run_without_kernelkiln
from samples import REAL_RUN

import kernelkiln
from kernelkiln import InputError, SetupError
from kernelkiln.exporter import writing

EARLIER = {"pk/a/__init__.py": "a = 1", "pk/b/__init__.py": "b = 1", "README.md": "first"}
LATER = {"pk/a/__init__.py": "a = 2", "pk/c/deep/data": b"\0", "README.md": "second"}


def tree(folder):
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_pip_and_python_find_only_what_the_new_export_holds(tmp_path):
    def installed(site):
        install = ["install", "-q", "--no-index", "--no-deps", "--no-build-isolation", "--target", tmp_path / site]
        subprocess.run([sys.executable, "-m", "pip", *install, out], check=True)
        return sorted(path.name for path in (tmp_path / site / "twice").glob("[!_]*"))

    kernelkiln.export(REAL_RUN, out := tmp_path / "twice", ["huber", "softmax"])
    assert installed("first") == ["huber", "softmax"]
    subprocess.run([sys.executable, "-m", "compileall", "-q", out / "twice"], check=True)
    kernelkiln.export(REAL_RUN, out, ["huber"], overwrite=True)
    assert installed("second") == ["huber"]
    assert not (out / "twice/softmax").exists() and not list(out.glob("twice/**/*.pyc"))


def test_a_file_of_the_same_size_and_second_is_not_read_from_pythons_cache(tmp_path):
    writing.write(tmp_path, EARLIER)
    subprocess.run(
        [sys.executable, "-m", "compileall", "-q", "--invalidation-mode=unchecked-hash", tmp_path], check=True
    )
    writing.write(tmp_path, LATER, overwrite=True)
    assert run_without_kernelkiln("import pk.a\nprint(pk.a.a)", tmp_path) == "2\n"


@pytest.mark.parametrize("earlier", [EARLIER, None], ids=["over an export", "new folder"])
@pytest.mark.parametrize("step", ["write_bytes", "replace", "mkdir"])
@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()], ids=["disk", "Ctrl-C"])
def test_a_failure_at_any_step_leaves_all_as_it_was(tmp_path, monkeypatch, earlier, step, fault):
    if earlier:
        writing.write(tmp_path / "out", earlier)
    before, original = tree(tmp_path), getattr(Path, step)
    for failing in itertools.count():
        calls = itertools.count()

        def fail_once(*arguments, calls=calls, failing=failing):
            if next(calls) == failing:
                raise fault
            return original(*arguments)

        monkeypatch.setattr(Path, step, fail_once)
        try:
            writing.write(tmp_path / "out", LATER, overwrite=True)
            break
        except (SetupError, KeyboardInterrupt):
            assert tree(tmp_path) == before
    assert failing > 1 and (tmp_path / "out/README.md").read_text() == "second" and not (tmp_path / "out/pk/b").exists()


def test_a_file_that_was_edited_is_not_removed(tmp_path):
    writing.write(tmp_path, EARLIER)
    (tmp_path / "pk/b/__init__.py").write_text("b = 'my work'")
    before = tree(tmp_path)
    with pytest.raises(InputError, match=r"b/__init__\.py was edited"):
        writing.write(tmp_path, LATER, overwrite=True)
    assert tree(tmp_path) == before


def test_an_earlier_versions_list_of_files_is_followed(tmp_path):
    writing.write(tmp_path, EARLIER)
    (tmp_path / writing.MANIFEST).write_text("".join(f"{name}\n" for name in EARLIER))
    (tmp_path / "pk/b/notes.txt").write_text("mine")
    writing.write(tmp_path, LATER, overwrite=True)
    assert tree(tmp_path / "pk/b") == {"notes.txt": b"mine"}


def test_no_link_leads_a_write_out_of_the_folder(tmp_path):
    writing.write(tmp_path / "mine", {"a/__init__.py": "mine"})
    (out := tmp_path / "out").mkdir()
    (out / "README.md").symlink_to(tmp_path / "mine/a/__init__.py")
    (out / "pk").symlink_to(tmp_path / "mine")
    with pytest.raises(InputError, match="a link leads"):
        writing.write(out, LATER, overwrite=True)
    (out / "pk").unlink()
    writing.write(out, LATER, overwrite=True)
    assert (tmp_path / "mine/a/__init__.py").read_text() == "mine"


@pytest.mark.parametrize("name", ["../up", "/root", "a/../../up", "a\\..\\up", "C:up", "a\nb", "a//b", "", ".exported"])
def test_a_path_must_be_plain(tmp_path, name):
    with pytest.raises(InputError, match="damaged"):
        writing.write(tmp_path / "out", {name: ""})
    assert not tree(tmp_path)
