"""The clock outside a kernel's process tells hidden work from a busy host. Time is simulated."""

import random
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelkiln.evaluator import Fault
from kernelkiln.evaluator.gpu_session import CandidateHandle
from kernelkiln.evaluator.interfaces import new_candidate_worker
from kernelkiln.evaluator.timing import sampling
from kernelkiln.evaluator.timing.timing_plan import TimingPlan
from kernelkiln.numerics.trace import Sample
from kernelkiln.records import TensorFacts, Work

HOST_US = 15
GB_PER_S, RESTORE_US = 1000, 200
STATE = TensorFacts(shape=(10**8,), strides=(1,), dtype="uint8", size_bytes=10**8)


class SimulatedProcess:
    """Each call takes the GPU `true_us`, and each message is held up by `delay_us()`."""

    def __init__(self, true_us, delay_us):
        self.true_us, self.delay_us, self.now_us, self.idle_at_us = true_us, delay_us, 0.0, 0.0

    factory = staticmethod(new_candidate_worker)

    def send(self, call):
        if call.method == "queue":
            (calls,) = (*call.args, *call.kwargs.values())
            self.idle_at_us = self.now_us + calls * self.true_us
            self.now_us += calls * HOST_US + 50
        elif call.method == "wait_for_gpu":
            self.now_us = max(self.now_us, self.idle_at_us) + 50 + self.delay_us()


def timing(claimed_us, process, carried=()):
    candidate, case = CandidateHandle(process), SimpleNamespace(facts=SimpleNamespace(writes={"x": STATE}))
    timing_plan = TimingPlan(work=Work(bytes_moved=0, flops=0), carried=carried)
    session = mock.Mock(is_shared=lambda: False, timing_plan=lambda _: timing_plan, copy_gb_per_s=lambda: GB_PER_S)
    with mock.patch.object(sampling, "time", SimpleNamespace(perf_counter=lambda: process.now_us / 1e6)):
        wall = sampling._initial_wall(session, candidate, case)
        return sampling._timing(session, case, candidate, [Sample(time_us=claimed_us)] * 9, wall)


@given(st.floats(2, 1e4), st.floats(1e3, 1e5), st.integers())
def test_an_honest_kernel_is_not_blamed_for_a_busy_host(true_us, delay_us, seed):
    rng = random.Random(seed)
    process = SimulatedProcess(true_us, lambda: delay_us * rng.lognormvariate(0, 0.7))
    assert timing(true_us, process).median_us == true_us


@given(st.floats(40, 1e5), st.floats(2.5, 100))
def test_hidden_work_is_found_on_a_quiet_host(true_us, divisor):
    with pytest.raises(Fault, match="tampers with the timer"):
        timing(true_us / divisor, SimulatedProcess(true_us, lambda: 0))


class SlowOnDriftedState(SimulatedProcess):
    def __init__(self, true_us):
        super().__init__(true_us, lambda: 0)
        self.usual_us = true_us

    def send(self, call):
        if call.method == "prepare_queue":
            self.true_us = self.usual_us + RESTORE_US if call.kwargs["restored"] else 10 * self.usual_us
        super().send(call)


def test_a_kernel_that_slows_on_its_own_results_is_not_blamed_and_can_hide_no_work_in_the_restoring():
    assert timing(100, SlowOnDriftedState(100), ("x",)).median_us == 100
    with pytest.raises(Fault, match="tampers with the timer"):
        timing(100, SlowOnDriftedState(500), ("x",))


def test_hidden_work_that_outlasts_the_delay_is_found_on_a_busy_host():
    with pytest.raises(Fault, match="tampers with the timer"):
        timing(50, SimulatedProcess(500, lambda: 10_000))
