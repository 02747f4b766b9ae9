"""A run that prefers memory, against the scripted pool. "50/8" is a kernel of 50 µs with a peak of 8 MiB."""

import pytest
from samples import stand_in_kernel, write_kernel
from scripted_pool import FLOOR_US, PYTORCH_MIB, outcome, real, replies

from kernelkiln import InputError, open_run
from kernelkiln.exporter.selection import choose
from kernelkiln.runs.storage.reader import open_leaderboard


def winner_of(run):
    winner = run.task("relu").winner
    assert open_leaderboard(run.folder).tasks["relu"].winner.id == winner.id
    return winner.id


def test_the_search_builds_on_the_leanest_kernel_and_tells_the_model(search, endpoint):
    endpoint.script(*replies("20/900", "30/900") * 2)
    seeds = [outcome("40/900"), outcome("80/300")]
    for prefer, best in (("speed", 3), ("Memory", 2)):
        run = search(out=prefer, seeds=seeds, attempts=2, prefer=prefer)
        assert winner_of(run) == best
        assert ("ranked by their highest peak" in run.attempt(3).prompt.user) == (prefer != "speed")
    assert (run.attempt(4).intent, run.attempt(4).parent) == ("speed_up", 2)
    assert any("peak 300 MiB" in note for note in search.notes)


def test_the_preference_can_change_on_resume_with_no_kernel_judged_again(search):
    seeds = [outcome("40/900"), outcome("80/300"), outcome("70/310")]
    assert winner_of(search(seeds=seeds, attempts=0)) == 1
    assert winner_of(search(prefer="memory")) == 3 and "evaluate" not in search.pool.kinds
    assert "Settings changed: prefer from speed to memory." in search.notes
    assert winner_of(search()) == 3 and winner_of(search(prefer="speed")) == 1


def test_replies_that_aimed_at_speed_do_not_use_up_the_patience(search, endpoint):
    endpoint.script(*replies(*["90/900"] * 4))
    assert len(search(seeds=[outcome("40/300")], attempts=9, patience=2).attempts) == 1 + 2
    task = search(prefer="memory").task("relu")
    assert (len(task.attempts), task.stopped) == (1 + 4, "no gain in 2 replies")


def test_a_task_is_at_the_limit_only_once_it_holds_no_more_than_its_outputs(search, endpoint):
    (output,) = real().facts.shapes["large"].outputs
    mib = output.size_bytes // 2**20
    endpoint.script(*replies(f"{FLOOR_US}/{mib}"))
    task = search(seeds=[outcome(f"{FLOOR_US}/{2 * mib}")], prefer="memory").task("relu")
    assert (task.winner.id, len(task.attempts), task.stopped) == (2, 2, "it is at the hardware's limit")


@pytest.mark.parametrize(("kernel", "exported"), [("500/300", True), (f"50/{2 * PYTORCH_MIB}", False)])
def test_an_export_takes_a_slower_winner_that_saves_memory_and_no_other(search, kernel, exported):
    run = search(seeds=[outcome(kernel)], attempts=0, prefer="memory")
    selections, skipped = choose([run], [], allow_slower=False)
    assert bool(selections) == exported and (exported or "needs more memory than PyTorch" in skipped["relu"])
    assert choose([run], [], allow_slower=True)[0]


@pytest.mark.parametrize("options", [{"prefer": "size"}, {"prefer": "memory", "protocol": "kernelbench"}], ids=str)
def test_a_preference_that_cannot_hold_is_refused(search, options):
    with pytest.raises(InputError, match="prefer"):
        search(**options)


def test_measured_peaks_decide_between_real_kernels(command, machine, on_stand_in, leaky_file, tmp_path):
    machine(on_stand_in)
    wasteful = stand_in_kernel("scratch = torch.empty(2**22)\nreturn x.maximum(0.1 * x)")
    slow = stand_in_kernel("time.sleep(0.005)\nreturn x.maximum(0.1 * x)")
    seeds = [f"--seed={write_kernel(tmp_path / name, code)}" for name, code in (("a", wasteful), ("b", slow))]
    done = command("run", leaky_file, "--out", "run", "--attempts", 0, "--prefer", "memory", *seeds)
    assert done.status == 0 and "attempt 2 wins" in done.out and "with a peak of" in done.out, done.out + done.err
    first, second = open_run("run").attempts
    assert second.peak_bytes < 2**20 and 2**24 < first.peak_bytes < 2**24 + 2**20
