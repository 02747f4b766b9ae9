import fcntl
import os
import shutil
import subprocess
import sys

import pytest
from staged_runs import mixed_run

from kernelkiln.runs.storage import writer_lock
from kernelkiln.runs.storage.store import write_run
from kernelkiln.runs.storage.writer_lock import is_idle

# Stands in for a file system without locks, which fails both kinds with one error.
NO_LOCKS = """
#include <errno.h>
#include <linux/fcntl.h>
#include <sys/syscall.h>
long syscall(long number, ...);
int flock(int file, int kind) { errno = FAILURE; return -1; }
int fcntl(int file, int command, long value) {
    return command == F_GETLK || command == F_SETLK ? flock(file, 0) : syscall(SYS_fcntl, file, command, value);
}
int fcntl64(int file, int command, long value) { return fcntl(file, command, value); }
"""
OPENS = """
import pathlib, sys
from kernelkiln import SetupError
from kernelkiln.runs.storage import store
from kernelkiln.runs.storage import database
database.BUSY_SECONDS = 0
for opening in (store.open_run, lambda folder: store.write_run(folder).__enter__()):
    try:
        opening(pathlib.Path(sys.argv[1]))
    except SetupError as error:
        print(error)
"""


def test_a_run_is_idle_unless_a_writer_has_it_and_asking_leaves_no_file(tmp_path):
    assert is_idle(tmp_path) and not list(tmp_path.iterdir())
    with write_run(tmp_path):
        assert not is_idle(tmp_path)
    assert is_idle(tmp_path)


def test_a_reader_that_is_looking_at_the_lock_does_not_turn_a_writer_away(tmp_path, monkeypatch):
    with (mixed_run(tmp_path) / "run.lock").open() as looking:
        fcntl.flock(looking, fcntl.LOCK_SH)
        monkeypatch.setattr(writer_lock.time, "sleep", lambda _: looking.close())
        with write_run(tmp_path):
            assert looking.closed and not is_idle(tmp_path)


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.parametrize("failure", ["ENOSYS", "ENOLCK"])
def test_a_file_system_without_locks_is_named_with_the_remedy(tmp_path, failure):
    library = tmp_path / "no_locks.so"
    build = ["gcc", "-shared", "-fPIC", f"-DFAILURE={failure}", "-o", library, "-xc", "-"]
    subprocess.run(build, input=NO_LOCKS, text=True, check=True)
    words = [sys.executable, "-c", OPENS, mixed_run(tmp_path / "run")]
    printed = subprocess.check_output(words, env=os.environ | {"LD_PRELOAD": str(library)}, text=True)
    assert printed.count("its file system has no locks. Keep the run on a local disk") == 2
