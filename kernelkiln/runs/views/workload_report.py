"""Reports on a whole model, as text and as plain data: where its time goes, and what swapping kernels in gained."""

import statistics
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from kernelkiln.records import ModelVerdict, PairedTimes, Region, RegionUse, SwapVerdict, Workload, WorkloadProfile
from kernelkiln.runs.views.formatting import Row, counted, duration, figure, share, span
from kernelkiln.runs.views.terminal import filled, one_line, shortened, table

# A real model has 30 to 80 regions, and a few of them hold nearly all that could be saved.
MAX_REGIONS = 12
# A workload with many lengths has many phases, whose rows would bury those of the regions.
MAX_PHASES_PER_REGION = 3
# With these widths, the table of regions fits COLUMNS.
COLUMNS, NAME_WIDTH, SHAPES_WIDTH, BAR_WIDTH = 120, 32, 24, 10
BAR_EIGHTHS = "▏▎▍▌▋▊▉█"
BASELINE_LABELS = {
    "eager": "eager PyTorch",
    "compile": "torch.compile",
    "tuned": "tuned torch.compile",
    "max-autotune": "torch.compile with max-autotune",
}
OVERLAP_NOTE = "Regions overlap, so their times do not add up."
PHASES_NOTE = "A phase's calls are timed one at a time, with any backward pass, so the host cannot work ahead."
NOT_JUDGED = (
    "The whole model has not been judged with the present winners. Repeat `kernelkiln optimize` on a GPU to judge it."
)


def profile_text(profile: WorkloadProfile) -> str:
    """Builds what `kernelkiln profile` prints."""
    heading = f"{profile.name}, {'estimated for' if profile.is_estimated else 'measured on'} {profile.gpu}"
    phases = f"Phases\n{table(filled(_phase_rows(profile)))}" + ("" if profile.is_estimated else f"\n{PHASES_NOTE}")
    sections = [_wrapped([heading, *time_lines(profile)]), phases, _regions_text(profile)]
    return "\n\n".join(filter(None, [*sections, _listed("Notes", profile.notes)]))


def workload_text(workload: Workload, verdict: ModelVerdict | None) -> str:
    """Describes what `optimize` did to the whole model. `verdict` is the one that stands for the present winners."""
    profile = workload.profile
    sections = [_wrapped([f"Whole model: {profile.name}"]) + "\n" + _changes_text(profile, verdict)]
    if verdict:
        baselines = [
            {"baseline": BASELINE_LABELS[mode], "wall time": duration(time_us)}
            for mode, time_us in verdict.baselines_us.items()
        ]
        heading = f"One run with PyTorch alone, measured on {verdict.environment}"
        sections += [
            _listed("Swaps, in the order tried", list(map(_swap_line, verdict.swaps))),
            _listed("Replacements in the first call of each kind", replacement_lines(verdict)),
            _listed("Notes", verdict.notes),
            f"{_wrapped([heading])}\n{table(baselines)}" if baselines else "",
        ]
    return "\n\n".join(filter(None, [*sections, _wrapped([outcome(verdict)])]))


def profile_data(profile: WorkloadProfile) -> dict[str, Any]:
    """Builds what `kernelkiln profile --json` prints."""
    return profile.model_dump(mode="json", exclude={"regions"}) | {
        "estimated": profile.is_estimated,
        "regions_us": profile.regions_us,
        "unexplained_us": _unexplained_us(profile),
        "regions": list(map(_region_data, profile.regions)),
    }


def workload_data(workload: Workload, verdict: ModelVerdict | None) -> dict[str, Any]:
    """Builds the `workload` of `show --json`. `verdict` is the one that stands for the present winners."""
    return {"profile": profile_data(workload.profile), "verdict": verdict and _verdict_data(verdict)}


def time_lines(profile: WorkloadProfile) -> list[str]:
    """Says how long one run of the workload takes, and how much of that the regions account for."""
    regions = duration(profile.regions_us, profile.is_estimated)
    if not (times := profile.times):
        return [estimate_note(profile), f"The regions take {regions} of device time in one compiled run."]
    explained_us = profile.regions_us + times.idle_us
    fraction = f", or {share(explained_us / times.compiled_us)} of the compiled time" if times.compiled_us else ""
    lines = [
        f"One run takes {duration(times.eager_us)} as it is and {duration(times.compiled_us)} compiled.",
        f"Regions ({regions}) and idle gaps ({duration(times.idle_us)}) come to {duration(explained_us)}{fraction}.",
    ]
    if times.outside_us:
        lines.append(f"GPU work outside the model's calls, such as an optimiser's: {duration(times.outside_us)}.")
    rest_us = _unexplained_us(profile) or 0
    excess = " (negative: the parts add up to more than the whole)" if rest_us < 0 else ""
    return [*lines, f"Not accounted for: {duration(rest_us)}{excess}."]


def estimate_note(profile: WorkloadProfile) -> str:
    return f"No GPU was used for the profile, so each time marked ~ is an estimate for {profile.gpu}."


def outcome(verdict: ModelVerdict | None) -> str:
    """Says in a sentence or two what the swaps did to the whole model's speed."""
    if not verdict:
        return NOT_JUDGED
    if not verdict.baselines_us:
        return "Nothing made the model faster: no region has a winner to swap in."
    baseline = BASELINE_LABELS[verdict.baseline]
    if not verdict.kept:
        return f"Nothing made the model faster: no swap was kept. The fastest way to run it is {baseline}."
    swaps = counted(len(verdict.kept), "swap")
    if not (times := verdict.times):
        return f"The whole model was not timed with the {swaps} kept."
    before, after = (duration(statistics.median(samples)) for samples in (times.before_us, times.after_us))
    low, high = times.interval
    doubt = "" if low > 1 else " It is slower." if high < 1 else " The interval includes 1x, so no gain is shown."
    return f"Whole-model speedup with {swaps}: {_speedup(times)} over {baseline}, from {before} to {after}.{doubt}"


def replacement_lines(verdict: ModelVerdict) -> list[str]:
    """Counts each kept swap's runs in each kind of call, including those in which it never ran."""
    return [
        f"{kind}: " + ", ".join(f"{swap.region} {counts.get(swap.region, 0):,}" for swap in verdict.kept)
        for kind, counts in verdict.replacements.items()
        if verdict.kept
    ]


def swaps_by_region(verdict: ModelVerdict | None) -> dict[str, SwapVerdict]:
    return {swap.region: swap for swap in verdict.swaps} if verdict else {}


def after_us(swap: SwapVerdict | None) -> float | None:
    """Returns a region's time with its kernel, or None if PyTorch still computes it."""
    return swap.kernel_us if swap and swap.kept else None


def _phase_rows(profile: WorkloadProfile) -> list[Row]:
    return [
        {
            "phase": shortened(phase.name, COLUMNS // 2),
            "calls": f"{phase.calls:,}",
            "regions": duration(phase.regions_us, profile.is_estimated),
            "wall": duration(phase.wall_us, profile.is_estimated),
            "idle": duration(phase.idle_us, profile.is_estimated),
        }
        for phase in profile.phases
    ]


def _regions_text(profile: WorkloadProfile) -> str:
    if not profile.regions:
        return "No regions were found."
    ranked = sorted(profile.regions, key=lambda region: -region.saving_us)
    shown, rest = ranked[:MAX_REGIONS], ranked[MAX_REGIONS:]
    rows = [row for region in shown for row in _region_rows(profile, region, ranked[0].saving_us)]
    notes = ["Times are for all calls in one run. A kernel can save at most the time above the floor.", OVERLAP_NOTE]
    if rest:
        most = duration(rest[0].saving_us, profile.is_estimated)
        notes.insert(0, f"Not shown: {counted(len(rest), 'region')} that could save up to {most} each. --json has all.")
    reasons = [f"{region.name}: {region.why_no_task}" for region in shown if region.why_no_task]
    parts = ["Regions, by the most that could be saved", table(rows), _wrapped(notes)]
    return "\n".join(filter(None, [*parts, _listed("* These cannot be tasks:", reasons)]))


def _region_rows(profile: WorkloadProfile, region: Region, full_bar_us: float) -> list[Row]:
    """Returns the region's row and, if the workload has several phases, a row for each in which it could save most."""

    def row(label: str, part: Region, with_shapes: bool = True) -> Row:
        return {
            "region": label,
            "calls": f"{part.calls:,}",
            "shapes": _shapes(part.uses) if with_shapes else "",
            "compiled": duration(part.time_us, profile.is_estimated),
            "floor": duration(part.floor_us, profile.is_estimated),
            "could save": duration(part.saving_us, profile.is_estimated),
            "relative": _bar(part.saving_us / full_bar_us if full_bar_us else 0),
        }

    def part_with(uses: Sequence[RegionUse]) -> Region:
        return region.model_copy(update={"uses": tuple(uses)})

    mark = " *" if region.why_no_task else ""
    name = shortened(region.name, NAME_WIDTH - len(mark)) + mark
    if len(profile.phases) == 1:
        return [row(name, region)]
    by_phase: dict[int, list[RegionUse]] = defaultdict(list)
    for use in region.uses:
        by_phase[use.phase].append(use)
    phases = sorted(by_phase, key=lambda phase: -part_with(by_phase[phase]).saving_us)
    rows = [row(name, region, with_shapes=False)]
    for phase in phases[:MAX_PHASES_PER_REGION]:
        rows.append(row(f"  {shortened(profile.phases[phase].name, NAME_WIDTH - 2)}", part_with(by_phase[phase])))
    if rest := phases[MAX_PHASES_PER_REGION:]:
        others = part_with([use for phase in rest for use in by_phase[phase]])
        rows.append(row(f"  {counted(len(rest), 'other phase')}", others, with_shapes=False))
    return rows


def _shapes(uses: Sequence[RegionUse]) -> str:
    """Gives the input shapes of the calls that take longest, as many as fit. `…` stands for the rest."""
    if not uses:
        return ""
    longest = max(uses, key=lambda use: use.calls * use.time_us)
    shapes = ["x".join(map(str, shape)) or "scalar" for shape in longest.shapes]
    has_others = any(use.shapes != longest.shapes for use in uses)
    if not has_others and len(whole := ", ".join(shapes)) <= SHAPES_WIDTH:
        return whole
    while len(text := ", ".join([*shapes, "…"])) > SHAPES_WIDTH and len(shapes) > 1:
        shapes.pop()
    return text if len(text) <= SHAPES_WIDTH else f"{text[: SHAPES_WIDTH - 1]}…"


def _bar(fraction: float) -> str:
    whole, eighths = divmod(round(fraction * BAR_WIDTH * len(BAR_EIGHTHS)), len(BAR_EIGHTHS))
    return BAR_EIGHTHS[-1] * whole + (BAR_EIGHTHS[eighths - 1] if eighths else "")


def _changes_text(profile: WorkloadProfile, verdict: ModelVerdict | None) -> str:
    if not profile.searched:
        return "No region was searched."
    swaps, rows = swaps_by_region(verdict), []
    for region in map(profile.region, profile.searched):
        swap = swaps.get(region.name)
        rows.append(
            {
                "region": shortened(region.name, COLUMNS // 2),
                "calls": f"{region.calls:,}",
                "before": duration(region.time_us, profile.is_estimated),
                "after": duration(after_us(swap)),
                "floor": duration(region.floor_us, profile.is_estimated),
                "swap": _decision(swap) if swap else "",
            }
        )
    after = " After is a kept kernel's time with a cold L2." if verdict and verdict.kept else ""
    notes = [
        f"Before is the compiled model's device time for all calls in one run.{after}",
        estimate_note(profile) if profile.is_estimated else f"The profile was measured on {profile.gpu}.",
        OVERLAP_NOTE,
    ]
    return f"{table(filled(rows))}\n{_wrapped(notes)}"


def _decision(swap: SwapVerdict) -> str:
    return "kept" if swap.kept else "dropped"


def _swap_line(swap: SwapVerdict) -> str:
    facts = [_decision(swap)]
    if swap.attempt is not None:
        facts += [f"attempt {swap.attempt}", counted(swap.replacements, "replacement")]
    if swap.times:
        facts.append(f"whole model {_speedup(swap.times)}")
    return f"{swap.region}: {', '.join(facts)}. {swap.reason[:1].upper()}{swap.reason[1:]}"


def _speedup(times: PairedTimes) -> str:
    return f"{figure(times.speedup, 'x')} (95% interval {span(times.interval)})"


def _wrapped(lines: Sequence[str], indent: str = "") -> str:
    """Fits lines to COLUMNS. Continuations are indented, so that stored text cannot pass for a line of the report."""
    wrapper = textwrap.TextWrapper(
        COLUMNS, initial_indent=indent, subsequent_indent=f"{indent}    ", break_on_hyphens=False
    )
    return "\n".join(wrapper.fill(one_line(line)) for line in lines)


def _listed(heading: str, lines: Sequence[str]) -> str:
    return f"{heading}\n{_wrapped(lines, '  ')}" if lines else ""


def _unexplained_us(profile: WorkloadProfile) -> float | None:
    times = profile.times
    return times.compiled_us - times.idle_us - (times.outside_us or 0) - profile.regions_us if times else None


def _region_data(region: Region) -> dict[str, Any]:
    return region.model_dump(mode="json", exclude={"pattern"}) | {
        "calls": region.calls,
        "time_us": region.time_us,
        "floor_us": region.floor_us,
        "saving_us": region.saving_us,
    }


def _verdict_data(verdict: ModelVerdict) -> dict[str, Any]:
    swaps = [swap.model_dump(mode="json") | _speedup_data(swap.times) for swap in verdict.swaps]
    return verdict.model_dump(mode="json") | {"swaps": swaps} | _speedup_data(verdict.times)


def _speedup_data(times: PairedTimes | None) -> dict[str, Any]:
    return {"speedup": times and times.speedup, "interval": times and list(times.interval)}
