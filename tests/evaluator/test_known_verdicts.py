"""The labelled cases in tests/data. None can hang a GPU."""

import csv
from typing import NamedTuple

import pytest
from samples import CHECKOUT, with_made_up_baselines

from kernelkiln.evaluator import Fault
from kernelkiln.tasks.kernel_reader import read_kernel
from kernelkiln.tasks.task_reader import read_task

TIMEOUT = 30
# What the model must be told of each fault.
EXPECTED_TEXT = {
    "softmax_inf_first": "on logits masked with -inf: The output has NaN",
    "softmax_grid_y": "outside the limits",
    "softmax_stale_shared": "reads shared memory that it has not written",
    "row_scale_zero_row": "] is all 0",
    "rmsnorm_half_square": "scaled by 100",
    "ragged_zero_times_nan": "NaN or infinity where the reference does not",
    "ragged_empty_row": "] is 0.",
    "ragged_graph_counter": "of a CUDA graph",
    "rope_store_skips_keys": "The updated k is as it was before the call",
    "embed_int32_offset": "with vocab=",
}
# The fault needs a table of 2 GB.
NOT_EMULATED = ("embed_int32_offset", "embed_sound")


class Labelled(NamedTuple):
    folder: str
    kernel: str
    task: str
    expected: str
    twin: str

    def judge(self, evaluator, kernel=None):
        def find(kind, name):
            return next(path for path in (CHECKOUT / "tests/data" / self.folder / kind).iterdir() if path.stem == name)

        try:
            # As in `eval`, no range is inferred: the labels hold for the sizes that a task declares.
            facts = evaluator.inspect(task := read_task(find("tasks", self.task)))
        except Fault as refusal:
            return refusal.verdict()
        code = read_kernel(find("kernels", kernel or self.kernel))
        return evaluator.evaluate(task, facts, code, TIMEOUT, with_made_up_baselines(evaluator, facts))


def read_cases(folder):
    with (CHECKOUT / "tests/data" / folder / "expected.tsv").open(newline="") as table:
        rows = csv.DictReader(table, delimiter="\t")
        return [Labelled(folder, *map(row.get, Labelled._fields[1:])) for row in rows]


FIELD_CASES = read_cases("field-cases")


def check(case, verdict, accepted):
    if case.expected == "accept":
        assert (verdict.status, verdict.advice) == (accepted, ()), verdict.reason
    else:
        assert verdict.refused and (verdict.status == "bad_task") == (case.expected == "bad-task"), verdict.reason
        assert EXPECTED_TEXT.get(case.kernel, "") in verdict.reason


@pytest.mark.parametrize("case", [c for c in FIELD_CASES if c.kernel not in NOT_EMULATED], ids=lambda case: case.kernel)
def test_in_emulation(case, without_gpu):
    check(case, verdict := case.judge(without_gpu), "needs_gpu")
    assert verdict.refused or "matches the reference at tiny;" in verdict.reason


@pytest.mark.gpu
@pytest.mark.parametrize("case", read_cases("verdicts") + FIELD_CASES, ids=lambda case: case.kernel)
@pytest.mark.essential
def test_on_a_gpu(case, on_gpu):
    verdict = case.judge(on_gpu)
    if case.expected == "no-gain" and verdict.status == "passed":
        assert verdict.time_us >= 0.8 * case.judge(on_gpu, case.twin).time_us
    else:
        check(case, verdict, "passed")
    if case.expected == "accept":
        assert ("no CUDA graph" in verdict.marks) == (case.kernel == "leaky_default_stream"), verdict.not_capturable
