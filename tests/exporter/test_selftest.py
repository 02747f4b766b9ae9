"""An exported package's self-test decides by the judge's rules, and its benchmark reads traces as the judge does."""

from types import SimpleNamespace

import pytest
from exported import run_self_test
from samples import GAIN, gain_kernel, stand_in_kernel, task_of

from kernelkiln.exporter.export_runtime import benchmark
from kernelkiln.numerics.trace import read_samples

TOP_K = task_of("tuple(x.topk(8))", "torch.randint(9, (64, 129)).float()")
LAST_OF_TIES = "values, indices = x.flip(1).topk(8)\nindices = 128 - indices\n"
ROUNDED = task_of("(x / 7).round().int()", "torch.randint(99, (64, 129)) * 0.5")
SCATTER = task_of("x.new_zeros(4).scatter(0, torch.arange(64) % 4, x)", "torch.rand(64)")


@pytest.fixture
def self_test(package_of, capsys):
    """Runs an export's self-test on the CPU, without streams or graphs. Gives whether it passed, and its output."""

    def self_test(task, kernel):
        return run_self_test(package_of(task, kernel), task.name), capsys.readouterr().out

    return self_test


@pytest.mark.parametrize(
    ("task", "body"),
    [
        (TOP_K, LAST_OF_TIES + "return values, indices"),
        (ROUNDED, "return (x / 7 + 0.5).floor().int()"),
        (SCATTER, "return x[:4].clone()"),
    ],
    ids=["ties", "steps", "collisions"],
)
def test_what_the_judge_leaves_open_passes(self_test, task, body):
    passed, output = self_test(task, stand_in_kernel(body))
    assert passed, output


@pytest.mark.parametrize(
    ("task", "body", "reason"),
    [
        (TOP_K, LAST_OF_TIES + "indices[0, 0] = x[0].argmin()\nreturn values, indices", "beyond any tie"),
        (TOP_K, LAST_OF_TIES + "indices[0, 0] = indices[0, 1]\nreturn values, indices", "same index twice"),
        (ROUNDED, "y = (x / 7).round().int()\ny[0, 0] += 5\nreturn y", "wrong in 1 of"),
        (ROUNDED, "return (x / 7).round().double()", "torch.float64"),
    ],
)
def test_one_wrong_value_fails(self_test, task, body, reason):
    passed, output = self_test(task, stand_in_kernel(body))
    assert not passed and reason in output


def test_gradients_are_checked(self_test):
    passed, output = self_test(GAIN, gain_kernel())
    assert passed and "backward" in output
    passed, output = self_test(GAIN, gain_kernel("return grad_output, self.gain * 1"))
    assert not passed and "backward: Result 1 is wrong" in output


def test_the_benchmark_times_only_the_work_between_its_two_spins():
    def event(name, start, end):
        span = SimpleNamespace(start=start, end=end, elapsed_us=lambda: end - start)
        return SimpleNamespace(name=name, time_range=span)

    spin = "at::cuda::spin_kernel(long)"
    events = [("flush", 0, 9), (spin, 10, 2000), ("first", 2001, 2002), ("last", 2003, 2004.5), (spin, 2005, 2006)]
    assert [sample.time_us for sample in read_samples(benchmark._activity(event(*e)) for e in events)] == [3.5]
