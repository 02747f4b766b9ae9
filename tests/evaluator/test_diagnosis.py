import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import CHECKOUT, passed
from scripted_pool import real

from kernelkiln.evaluator.timing.diagnosis import diagnose
from kernelkiln.evaluator.tools import nsight
from kernelkiln.evaluator.tools.nsight import LOADED_SECTORS, METRICS, OTHER_NAMES, READ, Counters, findings
from kernelkiln.records import LaunchFacts, Work

# Nsight Compute 2025.3 on an H200, with all but four of the metrics: a gather of stride 8, and an unpadded transpose.
TABLE = (CHECKOUT / "tests/data/nsight-h200.csv").read_text()
PLAIN = {"kernel": "k", "count": 1, "blocks": 16384, "threads": 256, "registers": 32, "local_bytes": 0}


def diagnosis(time_us, shape="large", baseline_us=None, **launch):
    launches = (LaunchFacts(**PLAIN | {"shared_bytes": 0, "blocks_per_sm": 8} | launch),)
    floor_us = real().baselines.shapes[shape].floor_us
    changes = {"floor_us": floor_us, "launches": launches}
    changes["fastest_baseline"] = baseline_us and passed(baseline_us).results[0].timing
    result = passed(time_us).results[0].model_copy(update=changes)
    return " ".join(diagnose(result, real().facts.shapes[shape], real().baselines))


@pytest.mark.parametrize(
    ("launch", "expected"),
    [
        ({}, "It moves the task's bytes at 2147 GB/s, 50% of the limit, so there is room."),
        ({"registers": 128, "blocks_per_sm": 2}, "25% occupancy. Occupancy is held down by registers."),
        ({"shared_bytes": 100_000, "blocks_per_sm": 2}, "held down by shared memory"),
        ({"threads": 16, "blocks_per_sm": 32}, "no whole number of warps"),
        ({"local_bytes": 96}, "96 bytes of local memory: registers spill"),
        ({"blocks": 32}, "leaves 100 of 132 SMs idle"),
        ({"blocks": 264}, "fills only 25%"),
        ({"blocks": 1100}, "1.04 waves"),
        ({"threads": None, "blocks_per_sm": None, "blocks": 32}, "32 blocks, 32 registers a thread. The grid leaves"),
        ({"count": 3}, "It makes 3 launches"),
    ],
)
def test_a_slow_kernel_is_told_why(launch, expected):
    assert expected in diagnosis(250, **launch)


def test_a_kernel_with_nothing_to_gain_is_not_sent_after_occupancy():
    assert "little is left" in diagnosis(128, blocks=32) and "idle" not in diagnosis(128, blocks=32)
    assert "Latency bounds" in diagnosis(2, "small", blocks=32) and "idle" not in diagnosis(2, "small", blocks=32)


def test_the_rate_is_that_of_the_bytes_that_are_needed():
    facts, baselines = real().facts.shapes["large"], real().baselines
    needed = baselines.shapes["large"].model_copy(update={"work": Work(bytes_moved=50 * 10**6, flops=0)})
    result = passed(25).results[0].model_copy(update={"floor_us": 12})
    (said,) = diagnose(result, facts, baselines.model_copy(update={"shapes": {"large": needed}}))
    assert "the bytes that it needs, 50 MB of the tensors' 537 MB, at 2000 GB/s" in said


def test_a_few_percent_short_of_the_floor_or_of_pytorch_is_room():
    assert "93% of the limit, so there is room" in diagnosis(136)
    assert "but PyTorch is faster, so there is room" in diagnosis(128, baseline_us=120)
    assert "little is left" in diagnosis(128, baseline_us=127)


@pytest.mark.parametrize(
    ("flops", "expected"), [(10**11, "50 TFLOP/s, and cuBLAS 50 without"), (10**9, "Memory bounds")]
)
def test_matching_cublas_in_float32_leaves_room_unless_memory_is_the_bound(flops, expected):
    facts = real().facts.shapes["large"].model_copy(update={"flops": flops})
    baselines = real().baselines.model_copy(update={"tflop_per_s": {"float32": 50.0}})
    result = passed(2000).results[0].model_copy(update={"floor_us": max(flops / 50e6, 126)})
    (said,) = diagnose(result, facts, baselines)
    assert expected in said and "little is left" not in said


@pytest.mark.parametrize(("share", "is_named"), [(0.03, False), (1, True)])
def test_scattered_loads_are_named_only_if_they_are_much_of_what_is_read(share, is_named):
    (gather,), _ = nsight.read_table(TABLE)
    values = gather.values | {LOADED_SECTORS: share * gather.values[READ] / 32}
    assert ("not coalesced" in findings([Counters(kernel="k", values=values)], 2**26)[0]) == is_named


def test_real_counters_name_the_planted_faults():
    gather, transpose = nsight.read_table(TABLE)
    absent = {LOADED_SECTORS, nsight.CYCLES, nsight.ACTIVE_CYCLES, *(name for name in METRICS if "gmma" in name)}
    assert set(gather[0].values) == set(METRICS) - absent - set(OTHER_NAMES)
    first, traffic = findings(gather, 2**26)
    assert "bound by DRAM" in first and "loads use 12% of each 32-byte sector" in first and "conflicts" not in first
    assert traffic.startswith("DRAM moves 4.")
    (line,) = findings(transpose, 2**29)
    assert "Bank conflicts cause 91%" in line and "coalesced" not in line


def test_dram_traffic_is_read_under_the_names_that_gb202_has_for_it():
    renamed = TABLE.replace("dram__bytes_read", "dram__bytes_op_read").replace(
        "dram__bytes_write", "dram__bytes_op_write"
    )
    assert renamed != TABLE and nsight.read_table(renamed) == nsight.read_table(TABLE)


@given(st.integers(0, len(TABLE)), st.text())
def test_a_table_that_is_cut_or_mixed_with_output_still_reads(end, noise):
    assert len(nsight.read_table(f"{noise}\n{TABLE[:end]}\n{noise}")) <= 2


@given(st.lists(st.dictionaries(st.sampled_from(METRICS), st.floats(0, 1e12, allow_subnormal=False)), max_size=3))
def test_any_counters_give_findings(launches):
    lines = findings([Counters(kernel="k", values=values) for values in launches], 1000)
    assert len(lines) <= 2 and "nan%" not in str(lines)


def test_nsight_compute_is_told_to_leave_the_clocks_alone():
    assert nsight.OPTIONS[nsight.OPTIONS.index("--clock-control") + 1] == "none"


def test_a_tensor_core_kernel_is_told_of_its_pipe_its_clock_and_its_idle_sms():
    values = {nsight.DURATION: 1e5, nsight.TENSOR_PIPE: 62, nsight.CYCLES: 1.4e5, nsight.ACTIVE_CYCLES: 1.19e5}
    (line,) = findings([Counters(kernel="k", values=values)], 0)
    assert "tensor core pipe is 62% busy. The SMs ran at 1.40 GHz. An SM holds no block for 15% of the time" in line
    assert "pipe is 9% busy" in findings([Counters(kernel="k", values=values | {nsight.TENSOR_PIPE: 9})], 0)[0]


@pytest.mark.parametrize(("precision", "is_named"), [("bfloat16", False), ("float32", True)])
def test_low_occupancy_is_no_fault_where_tensor_cores_are_the_bound(precision, is_named):
    facts = real().facts.shapes["large"].model_copy(update={"flops": 10**12, "precision": precision})
    baselines = real().baselines.model_copy(update={"shapes": {}})
    launch = LaunchFacts(**PLAIN | {"blocks": 140, "shared_bytes": 200_000, "blocks_per_sm": 1})
    result = passed(2000).results[0].model_copy(update={"floor_us": 1300, "launches": (launch,)})
    said = " ".join(diagnose(result, facts, baselines))
    assert ("held down" in said) == is_named and "1.06 waves" in said


def test_busy_tensor_cores_are_the_bound_whatever_l2_does_and_the_warps_wait_for():
    stalled = {nsight.CYCLES_AN_ISSUE: 10, next(iter(nsight.STALLS)): 5}
    values = {nsight.DURATION: 1e5, nsight.TENSOR_PIPE: 86, **dict.fromkeys(nsight.UNITS, 93), **stalled}
    (line,) = findings([Counters(kernel="k", values=values)], 0)
    assert "bound by the tensor cores" in line and "Warps spend" not in line
