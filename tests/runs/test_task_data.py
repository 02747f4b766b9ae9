"""A run holds its tasks' data files, so it goes on where the task's folder is absent or has changed."""

import secrets
import sqlite3

import pytest
from samples import LEAKY

from kernelkiln import InputError, open_run
from kernelkiln.runs.storage.reader import Reader
from kernelkiln.runs.storage.store import write_run
from kernelkiln.tasks import data_files


@pytest.fixture
def stored(tmp_path):
    """A run of two tasks with one data file, which has since been overwritten. Returns the file's first content."""
    (file := tmp_path / "table.bin").write_bytes(content := secrets.token_bytes(64))
    data_files.offer(described := data_files.describe(content), file, file.read_bytes)
    with write_run(tmp_path / "run") as store:
        for name in ("leaky", "twin"):
            store.put_task(LEAKY.model_copy(update={"name": name, "data": {"table.bin": described}}))
    file.write_bytes(b"edited")
    return content


def read_with_reader(folder):
    with Reader(folder) as reader:
        return reader.task("leaky")


@pytest.mark.parametrize("read", [read_with_reader, lambda folder: open_run(folder).task("leaky").task])
def test_a_moved_run_gives_the_file_as_it_was(tmp_path, stored, read):
    task = read((tmp_path / "run").rename(tmp_path / "moved"))
    assert data_files.content_of(task, "table.bin") == stored
    (tmp_path / "moved/run.sqlite").unlink()
    with pytest.raises(InputError, match="removed"):
        data_files.content_of(task, "table.bin")
    assert not (tmp_path / "moved/run.sqlite").exists()


@pytest.mark.parametrize("content", [b"other", "text", 7])
def test_a_damaged_copy_is_not_used(tmp_path, stored, content):
    with sqlite3.connect(tmp_path / "run/run.sqlite") as database:
        assert database.execute("UPDATE task_data SET content = ?", [content]).rowcount == 1
    database.close()
    with pytest.raises(InputError, match="damaged"):
        data_files.content_of(read_with_reader(tmp_path / "run"), "table.bin")
