"""Nothing is timed while the driver scrubs memory that the judge has freed."""

from types import SimpleNamespace

import pytest
from samples import judge, stand_in_kernel

from kernelkiln.evaluator.gpu import device_memory
from kernelkiln.evaluator.workers.client import Worker


@pytest.fixture
def gpu(monkeypatch):
    """A fake GPU of 140 GB, with a clock that only sleeping moves."""
    gpu = SimpleNamespace(now=5.0, free=0, cached=0)

    def empty_cache():
        gpu.free, gpu.cached = gpu.free + gpu.cached, 0

    def sleep(seconds):
        gpu.now += seconds

    monkeypatch.setattr(device_memory, "time", SimpleNamespace(monotonic=lambda: gpu.now, sleep=sleep))
    monkeypatch.setattr(device_memory.torch.cuda, "mem_get_info", lambda: (gpu.free, 140 * 10**9))
    monkeypatch.setattr(device_memory.torch.cuda, "empty_cache", empty_cache)
    return gpu


@pytest.mark.parametrize(
    ("free_gb", "freed_gb", "passed", "waited"),
    [(10, [30], 0, 0.1), (10, [30, 60], 0, 0.3), (10, [30], 0.04, 0.06), (10, [30], 1, 0), (80, [30], 0, 0)],
    ids=["once", "twice", "part way", "long ago", "enough is free"],
)
def test_the_wait_is_as_long_as_the_scrub_has_left(gpu, free_gb, freed_gb, passed, waited):
    memory = device_memory.DeviceMemory()
    for size in freed_gb:
        gpu.free, gpu.cached = free_gb * 10**9, size * 10**9
        memory.release_cached_memory()
    before = gpu.now = gpu.now + passed
    memory.wait_for_scrub()
    assert gpu.now - before == pytest.approx(waited)


def test_every_timed_call_comes_straight_after_the_wait(on_stand_in, monkeypatch):
    calls = []
    exchange = Worker.exchange

    def record(worker, message, seconds):
        calls.append(message and message.get("method"))
        return exchange(worker, message, seconds)

    monkeypatch.setattr(Worker, "exchange", record)
    assert judge(on_stand_in, stand_in_kernel()).status == "passed"
    assert {calls[place - 1] for place, method in enumerate(calls) if method == "timed_call"} == {"wait_for_scrub"}
