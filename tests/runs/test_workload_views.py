import contextlib
import json
import sqlite3

import pytest
from browsers import open_browser, serving
from rich.cells import cell_len
from staged_runs import ENVIRONMENT, WORDS, mixed_run, staged, timed, won

from kernelkiln import InputError
from kernelkiln.cli import show
from kernelkiln.records import (
    ModelVerdict,
    PairedTimes,
    Phase,
    Region,
    RegionPattern,
    RegionUse,
    SwapVerdict,
    Workload,
    WorkloadProfile,
    WorkloadTimes,
)
from kernelkiln.runs.storage.reader import Reader
from kernelkiln.runs.views.web import charts, html_file
from kernelkiln.runs.views.workload_report import profile_data, profile_text, workload_text

PATTERN = RegionPattern(fingerprint="abc", formulas=("rows",), sizes={"rows": 0}, inputs=("x",))
PHASES = (
    Phase(name="prefill", calls=1, regions_us=10_000, wall_us=12_000, idle_us=1_000),
    Phase(name="decode", calls=10, regions_us=70_000, wall_us=88_000, idle_us=14_000),
)


def use(phase, calls, time_us, floor_us, shapes=((1, 1, 1024),)):
    return RegionUse(phase=phase, shapes=shapes, calls=calls, time_us=time_us, floor_us=floor_us)


def region(name, *uses, **fields):
    return Region(**{"name": name, "kind": "module", "where": "layers.0", "uses": uses, "pattern": PATTERN} | fields)


REGIONS = (
    region("mlp", use(0, 4, 2000, 1500, ((1, 512, 1024),)), use(1, 40, 800, 350)),
    region("attention", use(1, 40, 400, 150), pattern=None, why_no_task="It writes to a cache."),
    region("norm", use(1, 80, 100, 37.5)),
    region("rope", use(1, 40, 50, 25)),
)


def profile(**fields):
    times = WorkloadTimes(eager_us=250_000, compiled_us=100_000, idle_us=15_000, outside_us=2_000)
    own = {"name": "decoder", "digest": "d", "gpu": "H100", "times": times, "entry_points": ("",), "phases": PHASES}
    own |= {"regions": REGIONS, "searched": ("mlp", "norm", "rope"), "notes": ("model.py:7 calls item().",)}
    return WorkloadProfile(**own | fields)


def estimated():
    return profile(times=None, phases=[phase.model_copy(update={"wall_us": None, "idle_us": None}) for phase in PHASES])


def paired(*after_us):
    return PairedTimes(before_us=[96_000] * len(after_us), after_us=after_us)


FASTER = paired(75_000, 80_000, 81_000)
SWAPS = (
    SwapVerdict(
        region="mlp", attempt=1, kept=True, reason="It is faster.", replacements=44, kernel_us=24_000, times=FASTER
    ),
    SwapVerdict(region="norm", attempt=2, kept=False, reason="The results differ.", replacements=80, kernel_us=7_000),
    SwapVerdict(region="rope", attempt=None, kept=False, reason="It has no winner."),
)


def verdict(**fields):
    own = {"environment": ENVIRONMENT, "baselines_us": {"eager": 250_000, "compile": 96_000}, "baseline": "compile"}
    own |= {"swaps": SWAPS, "times": FASTER, "replacements": {"prefill": {}, "decode": {"mlp": 4}}}
    return ModelVerdict(**own | fields)


def optimized_run(folder, found=None):
    with staged(folder) as builder:
        builder.attempt("mlp", won(4))
        builder.attempt("norm", won(5))
        builder.attempt("rope", timed(30))
        builder.store.set_workload(Workload(profile=found or profile(), verdict=verdict()))
    return folder


def wordy_workload():
    """Has WORDS, and a line of its own, wherever a model or a foreign run can put text."""
    words = f"{WORDS}\nforged"
    regions = [region(words, use(0, 1, 9, 1), where=words), region("b", use(1, 1, 2, 1), why_no_task=words)]
    phases = [phase.model_copy(update={"name": words}) for phase in PHASES]
    found = profile(name=words, gpu=words, phases=phases, regions=regions, searched=[words], notes=[words])
    swap = SWAPS[0].model_copy(update={"region": words, "reason": words})
    return Workload(profile=found, verdict=verdict(swaps=[swap], replacements={words: {words: 1}}, notes=[words]))


def lines_of(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def after_swaps(found, judged):
    return lines_of(workload_text(Workload(profile=found, verdict=judged), judged))


@pytest.fixture
def shown(capsys):
    def shown(*arguments, **options):
        show.command(*arguments, **options)
        return capsys.readouterr().out

    return shown


def test_a_profile_accounts_for_the_measured_time():
    lines = lines_of(profile_text(profile()))
    assert lines[:5] == [
        "decoder, measured on H100",
        "One run takes 250.00 ms as it is and 100.00 ms compiled.",
        "Regions (80.00 ms) and idle gaps (15.00 ms) come to 95.00 ms, or 95% of the compiled time.",
        "GPU work outside the model's calls, such as an optimiser's: 2.00 ms.",
        "Not accounted for: 3.00 ms.",
    ]
    assert "decode 10 70.00 ms 88.00 ms 14.00 ms" in lines and lines[-1] == "model.py:7 calls item()."
    shorter = WorkloadTimes(eager_us=1, compiled_us=93_000, idle_us=15_000)
    assert "Not accounted for: -2.00 ms (negative" in profile_text(profile(times=shorter))


def test_regions_are_ranked_and_split_by_phase():
    lines = lines_of(text := profile_text(profile()))
    first = lines.index("region calls shapes compiled floor could save relative") + 1
    assert lines[first : first + 4] == [
        "mlp 44 40.00 ms 20.00 ms 20.00 ms ██████████",
        "decode 40 1x1x1024 32.00 ms 14.00 ms 18.00 ms █████████",
        "prefill 4 1x512x1024 8.00 ms 6.00 ms 2.00 ms █",
        "attention * 40 16.00 ms 6.00 ms 10.00 ms █████",
    ]
    assert "attention: It writes to a cache." in lines and "do not add up" in text and "~" not in text


def test_one_phase_needs_one_row_for_each_region():
    regions = [region("norm", use(0, 2, 10, 4, ((8, 64), ())), use(0, 1, 5, 9, ((2, 64), ())))]
    text = profile_text(profile(phases=PHASES[:1], regions=regions, searched=()))
    assert "norm 3 8x64, scalar, … 25.00 µs 17.00 µs 12.00 µs ██████████" in lines_of(text)


def test_a_large_profile_fits_and_counts_what_it_leaves_out():
    phases = [Phase(name=f"{'阶段' * 30} {number}", calls=1, regions_us=1) for number in range(5)]
    shapes = ((16, 32, 4096, 4096, 128, 128), (16, 4096))
    regions = [
        region(f"{'Block' * 20}_{number}", *(use(phase, 20_000, 40 - number, 1, shapes) for phase in range(5)))
        for number in range(40)
    ]
    text = profile_text(profile(times=None, phases=phases, regions=regions, searched=(), notes=["break " * 50]))
    assert max(map(cell_len, text.splitlines())) <= 120
    assert "Block_11 " in text and "Block_12" not in text
    assert "2 other phases 40,000 ~1.60 s ~40.00 ms ~1.56 s ████" in lines_of(text)
    assert "Not shown: 28 regions that could save up to ~2.70 s each." in text


def test_a_profile_with_nothing_in_it_is_shown():
    times = WorkloadTimes(eager_us=0, compiled_us=0, idle_us=0)
    assert "No regions were found." in profile_text(profile(times=times, phases=(), regions=(), searched=()))
    unused = profile(regions=[region("idle")], searched=())
    assert "idle 0 0.00 µs 0.00 µs 0.00 µs" in lines_of(profile_text(unused))
    assert charts.region_bars(unused, None)[0].before_width == 0


def test_every_time_of_an_estimated_profile_is_marked():
    words = (text := profile_text(estimated())).split()
    times = [words[place - 1] for place, word in enumerate(words) if word in ("µs", "ms", "s")]
    assert len(times) == 30 and all(time.startswith("~") for time in times)
    assert "No GPU was used for the profile, so each time marked ~ is an estimate for H100." in text
    assert "mlp 44 ~40.00 ms 24.00 ms ~20.00 ms kept" in after_swaps(estimated(), verdict())


def test_a_profiles_data_has_the_derived_figures_and_no_patterns():
    data = json.loads(json.dumps(profile_data(profile())))
    assert (data["estimated"], data["regions_us"], data["unexplained_us"]) == (False, 80_000, 3_000)
    assert set(data) >= set(WorkloadProfile.model_fields) and "fingerprint" not in json.dumps(data)
    first = data["regions"][0]
    assert [first[name] for name in ("calls", "time_us", "floor_us", "saving_us")] == [44, 40_000, 20_000, 20_000]
    assert first["uses"][0]["shapes"] == [[1, 512, 1024]]
    assert [profile_data(estimated())[name] for name in ("estimated", "unexplained_us")] == [True, None]


def test_the_report_gives_each_swap_and_the_wholes_speedup():
    lines = after_swaps(profile(), verdict())
    assert {
        "mlp 44 40.00 ms 24.00 ms 20.00 ms kept",
        "norm 80 8.00 ms 3.00 ms dropped",
        "mlp: kept, attempt 1, 44 replacements, whole model 1.20x (95% interval 1.19-1.28). It is faster.",
        "norm: dropped, attempt 2, 80 replacements. The results differ.",
        "rope: dropped. It has no winner.",
        "prefill: mlp 0",
        "decode: mlp 4",
        "eager PyTorch 250.00 ms",
        "torch.compile 96.00 ms",
    } <= set(lines)
    assert lines[-1] == (
        "Whole-model speedup with 1 swap: 1.20x (95% interval 1.19-1.28) over torch.compile, from 96.00 ms to 80.00 ms."
    )


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"swaps": SWAPS[1:], "times": None}, "Nothing made the model faster: no swap was kept."),
        ({"times": paired(90_000, 95_000, 99_000)}, "The interval includes 1x, so no gain is shown."),
        ({"times": paired(98_000, 99_000)}, "It is slower."),
        ({"times": None}, "The whole model was not timed with the 1 swap kept."),
    ],
)
def test_no_gain_is_said_plainly(fields, expected):
    assert expected in " ".join(after_swaps(profile(), verdict(**fields)))


def test_show_reports_the_whole_model(tmp_path, shown):
    assert "Whole-model speedup with 1 swap: 1.20x" in shown(optimized_run(tmp_path))
    data = json.loads(shown(tmp_path, as_json=True))["workload"]
    assert data["profile"] == profile_data(profile())
    assert data["verdict"]["speedup"] == 1.2 and data["verdict"]["interval"] == [96 / 81, 96 / 75]
    assert [swap["speedup"] for swap in data["verdict"]["swaps"]] == [1.2, None, None]


def test_a_new_winner_hides_the_old_verdict(tmp_path, shown):
    with staged(optimized_run(tmp_path)) as builder:
        builder.attempt("rope", won(1))
    with Reader(tmp_path) as reader:
        page, _ = html_file.run_page(reader)
    for text in (shown(tmp_path), page):
        assert "has not been judged with the present winners" in text and "kernelkiln optimize" in text
        assert "40.00 ms" in text and "24.00 ms" not in text and "Whole-model speedup" not in text
    assert json.loads(shown(tmp_path, as_json=True))["workload"]["verdict"] is None


@pytest.mark.parametrize(("write", "task"), [(mixed_run, None), (optimized_run, "mlp")])
def test_other_runs_and_single_tasks_show_no_whole_model(tmp_path, shown, write, task):
    assert "Whole model" not in shown(write(tmp_path), task)
    assert json.loads(shown(tmp_path, task, as_json=True))["workload"] is None
    with Reader(tmp_path) as reader:
        assert "Whole model" not in html_file.run_page(reader, task)[0]


def test_stored_text_stays_text_in_the_terminal():
    workload = wordy_workload()
    for text in (profile_text(workload.profile), workload_text(workload, workload.verdict)):
        assert "[bold]\\x1b[2J\\u202e" in text and text.replace("\n", "").isprintable()
        assert "\nforged" not in text


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("$.profile.searched[0]", "missing"),
        ("$.profile.regions[1].name", "mlp"),
        ("$.profile.regions[0].uses[0].phase", 2),
        ("$.profile.regions[0].uses[0].phase", -1),
        ("$.profile.regions[0].uses[0].calls", -1),
        ("$.profile.regions[0].uses[0].calls", 10**400),
        ("$.profile.regions[0].uses[0].time_us", 1e308),
        ("$.verdict.baseline", "tuned"),
        ("$.verdict.swaps[0].region", "missing"),
        ("$.verdict.times.after_us", [1, 2]),
        ("$.verdict.times.after_us[0]", 1e-320),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_damaged_workload_is_refused(tmp_path, shown, path, value):
    with contextlib.closing(sqlite3.connect(optimized_run(tmp_path) / "run.sqlite")) as db, db:
        db.execute("UPDATE workload SET record = json_set(record, ?, json(?))", (path, json.dumps(value)))
    for options in ({}, {"as_json": True}, {"html": tmp_path / "page.html"}):
        with pytest.raises(InputError, match="is damaged"):
            shown(tmp_path, **options)


def test_the_chart_has_one_scale_and_every_searched_region():
    mlp, attention, norm, _ = charts.region_bars(profile(), verdict())
    assert (mlp.before_width, mlp.after_width, mlp.floor_x) == (100, 60, 50)
    assert (attention.before_width, norm.before_width, norm.after_width) == (40, 20, None)
    many = profile(regions=[region(str(number), use(0, 1, 50 - number, 1)) for number in range(30)], searched=["20"])
    assert [row.region.name for row in charts.region_bars(many, None)] == [*map(str, range(12)), "20"]


@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("playwright")
    with open_browser() as browser:
        yield browser


@pytest.fixture(params=["file", "served"])
def overview(request, browser, tmp_path):
    """Opens a run's overview. The test fails on any console message, page error or dialog."""
    faults = []
    with contextlib.ExitStack() as stack:

        def overview(folder):
            show.command(folder, html=(file := tmp_path / "page.html"))
            address = file.as_uri() if request.param == "file" else stack.enter_context(serving(folder)).url
            page = stack.enter_context(contextlib.closing(browser.new_page()))
            for event in ("console", "pageerror", "dialog"):
                page.on(event, lambda fault: faults.append(str(fault)))
            page.goto(address)
            return page

        yield overview
    assert not faults


def rows_in(page, table):
    return [" ".join(text.split()) for text in page.locator(f"#{table} tbody tr").all_inner_texts()]


@pytest.mark.browser
def test_the_page_draws_the_regions_and_links_to_their_tasks(tmp_path, overview):
    page = overview(optimized_run(tmp_path, estimated()))
    assert rows_in(page, "regions")[:2] == [
        "mlp module in layers.0 ~40.00 ms 24.00 ms ~20.00 ms 44 kept",
        "attention module in layers.0 ~16.00 ms \N{EN DASH} ~6.00 ms 40 cannot be a task",
    ]
    assert rows_in(page, "swaps")[1] == "norm dropped #2 80 \N{EN DASH} The results differ."
    assert rows_in(page, "phases") == ["prefill 1 ~10.00 ms", "decode 10 ~70.00 ms"]
    before, after = (page.locator(f"#regions rect.{kind}").first.bounding_box() for kind in ("estimated", "after"))
    assert after["width"] / before["width"] == pytest.approx(0.6, abs=0.02)
    assert page.locator("#regions a").all_inner_texts() == ["mlp", "norm", "rope"]
    page.locator("#regions a").first.click()
    page.locator("h1:text-is('mlp')").wait_for()


@pytest.mark.browser
def test_stored_text_stays_text_in_the_page(tmp_path, overview):
    workload = wordy_workload()
    with staged(tmp_path) as builder:
        builder.attempt(workload.profile.searched[0], won(4))
        builder.store.set_workload(workload)
    page = overview(tmp_path)
    for part in ("workload", "regions", "swaps", "phases"):
        assert "<img src=x onerror=alert(1)> [bold]\\x1b[2J\\u202e" in page.locator(f"#{part}").inner_text()
    assert page.locator("main img, main script").count() == 0
