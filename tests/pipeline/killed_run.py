"""Runs one command again for each number on stdin, and kills it with SIGKILL at that write or commit."""

import itertools
import json
import os
import re
import signal
import sqlite3
import sys
from pathlib import Path

from scripted_pool import ScriptedPool, real

from kernelkiln.pipeline.start import advance

FOLDER, OPTIONS = Path(sys.argv[1]), json.loads(sys.argv[2])


def log(name, text):
    with (FOLDER / name).open("a") as file:
        print(json.dumps(text), file=file)


class LoggingPool(ScriptedPool):
    def evaluate(self, job):
        log("judged", job.kernel.digest)
        return super().evaluate(job)


def run_until(statement):
    connect, count, wrote = sqlite3.connect, itertools.count(1), False

    def trace(sql):
        nonlocal wrote
        counts = (wrote and sql == "COMMIT") or re.search("^(INSERT|UPDATE)|CREATE", sql)
        wrote = bool(counts or wrote) and sql != "COMMIT"
        if counts and next(count) == statement:
            os.kill(os.getpid(), signal.SIGKILL)

    def connect_with_trace(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA cache_size = 1")  # so that a transaction reaches the file before its commit
        database.set_trace_callback(trace)
        return database

    sqlite3.connect = connect_with_trace
    advance(FOLDER / "tasks", FOLDER / "run", OPTIONS, progress=lambda line: log("told", line), open_pool=LoggingPool)
    os._exit(0)


real()
for line in sys.stdin:
    if not (pid := os.fork()):
        run_until(int(line))
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
