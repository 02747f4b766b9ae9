"""What timed calls get and how much memory they hold, in real workers."""

import pytest
from samples import GAIN, LEAKY, gain_kernel, judge, stand_in_kernel, task_of

from kernelkiln.evaluator.interfaces import new_candidate_worker
from kernelkiln.evaluator.timing.sampling import unchecked_times_us

OUTPUT_BYTES = 64 * 129 * 4
RIGHT = "return torch.nn.functional.leaky_relu(x, 0.1)"
ONE_SHAPE = LEAKY.model_copy(update={"shapes": LEAKY.shapes[:1]})
SCRATCH = """
if not hasattr(self, "kept"):
    self.kept = torch.empty(1000, device=x.device)
if "KEPT" not in globals():
    globals()["KEPT"] = torch.empty(2000, device=x.device)
for_this_call = torch.empty(4000, device=x.device)
"""


def test_peak_memory_counts_the_output_and_scratch_space_wherever_it_is_kept(verdict_of):
    verdict = verdict_of(stand_in_kernel(SCRATCH + RIGHT), ONE_SHAPE)
    assert verdict.status == "passed", verdict.reason
    assert verdict.results[0].timing.peak_bytes == OUTPUT_BYTES + 4 * 7000


def test_a_kernel_whose_scratch_space_does_not_fit_twice_passes_without_a_figure(on_stand_in):
    once = "if vars(os).setdefault('owner', type(self)) is not type(self):\n    raise torch.OutOfMemoryError\n"
    verdict = judge(on_stand_in, stand_in_kernel(once + RIGHT), ONE_SHAPE)
    assert verdict.status == "passed" and verdict.results[0].timing.peak_bytes is None, verdict.reason


SAVING = """
from kernelkiln.runtime import save_for_backward
save_for_backward(extra=(extra := torch.zeros(5000, device=x.device)))
return (x + self.shift).mul_(self.gain)"""
BACKWARD = "grad_gain = (x + self.shift).mul_(grad_output).sum(0)\nreturn grad_output * self.gain, grad_gain"


@pytest.mark.parametrize(("asks_for", "saved_bytes"), [("x", 0), ("x, extra", 20000)], ids=["plain", "saving"])
def test_a_backward_shapes_memory_covers_both_passes_and_its_time_only_one(verdict_of, asks_for, saved_bytes):
    forward = SAVING if saved_bytes else SAVING.splitlines()[-1]
    verdict = verdict_of(gain_kernel(BACKWARD, asks_for, forward), GAIN)
    assert verdict.status == "passed", verdict.reason
    peaks = [result.timing.peak_bytes for result in verdict.results]
    # The forward's output, and then the gradients of x and of the gain.
    assert peaks == [saved_bytes + 7 * 48 * 4, saved_bytes + (7 + 7 + 1) * 48 * 4]


APPEND = "cache[position] = new\n        position += 1"
APPENDING = task_of("None", "torch.rand(8, 16), torch.rand(1, 16), torch.tensor([7])", "cache, new, position")
APPENDING = APPENDING.model_copy(update={"source": APPENDING.source.replace("return None", APPEND)})
APPENDER = stand_in_kernel("cache[position] = new\nposition += 1", arguments="cache, new, position")


def test_a_position_at_the_end_of_its_cache_does_not_advance_between_calls(verdict_of):
    verdict = verdict_of(APPENDER, APPENDING)
    assert verdict.status == "passed" and verdict.not_capturable is None, verdict.reason


def test_each_call_that_tunes_starts_from_the_same_state(on_stand_in):
    facts, session = on_stand_in.inspect(APPENDING, with_neighbours=False), on_stand_in._session
    (case,) = facts.timed(APPENDING)
    session.load_task_state(APPENDING, facts)
    with session.candidate(new_candidate_worker, 60) as candidate:
        candidate.load(APPENDER, on_stand_in.builds.folder_of(APPENDER))
        session.load_case([candidate], case)
        session.stage_timed_inputs(case)
        assert len(unchecked_times_us(candidate, 5)) == 5
        candidate.api.plain_call()
        assert session.referee.check_outputs() == 0


RAGGED = "(x * (torch.arange(64, device=x.device) < lengths[:, None])[..., None]).sum(1)"
RAGGED_TASK = task_of(RAGGED, "torch.rand(16, 64, 8), torch.randint(1, 65, (16,))", "x, lengths")
WHILE_TIMED = """
import sys
frames = [sys._getframe()]
while frames[-1].f_back:
    frames.append(frames[-1].f_back)
if any(frame.f_code.co_name == "timed_call" for frame in frames):
    {}
"""


def test_timed_calls_share_their_lengths_and_a_cached_answer_is_still_caught(verdict_of):
    same = WHILE_TIMED.format("assert vars(self).setdefault('first', lengths.tolist()) == lengths.tolist()")
    verdict = verdict_of(stand_in_kernel(f"{same}return {RAGGED}", arguments="x, lengths"), RAGGED_TASK)
    assert verdict.status == "passed", verdict.reason
    cached = WHILE_TIMED.format(f"return vars(self).setdefault(str(lengths), {RAGGED}).clone()")
    verdict = verdict_of(stand_in_kernel(f"{cached}return {RAGGED}", arguments="x, lengths"), RAGGED_TASK)
    assert "goes wrong on later calls" in verdict.reason


def test_a_kernel_that_reads_only_what_is_needed_does_no_less_work(on_stand_in):
    task = task_of("x[ids]", "torch.rand(256, 128), torch.tensor([5, 9])", "x, ids")
    task = task.model_copy(update={"domains": {"x": "as_given"}})
    facts = on_stand_in.inspect(task, with_neighbours=False)
    verdict = on_stand_in.evaluate(task, facts, stand_in_kernel("return x[ids]", arguments="x, ids"), 60)
    (result,) = verdict.results
    assert result.floor_us == pytest.approx((4 * 512 + 16) / 10e3) and "less work" not in verdict.marks
    assert result.baselines_peak_bytes == {"eager": 1024, "compile": 1024, "tuned": 1024}
    assert on_stand_in.baselines(task, facts).work_of(facts.shapes["default"]).bytes_moved == 4 * 512 + 16
