"""What a sweep shows besides its winner: faulty options, the source of its speed, determinism, and warnings."""

from collections import Counter
from collections.abc import Iterator

from sweeper.config import Check, DeviceKind, Settings
from sweeper.judge.results import PENDING, StudyResults
from sweeper.judge.selection import SpeedComparison
from sweeper.records import REPEAT, CellReport, Result, SearchStep, Speed, WorkloadReport, group_of

NOTICEABLE_S = 5
# A slow first pass counts as more than noise only if it exceeds both of these.
NEW_SHAPE_RATIO = 1.25
NEW_SHAPE_SECONDS = 0.5
NOISY_LIMIT = 0.5  # above this rounding limit, a gradient could be half wrong and pass


def blame_options(rows: list[CellReport]) -> None:
    """Name the faulty option: no equivalent cell has it, and it is some failing cell's only suspect group."""
    judged = [row for row in rows if row.competes and row.verdict != "unchecked"]
    cleared = {option for row in judged if row.verdict == "equivalent" for option in row.overrides}
    failing = [row for row in judged if row.diagnosis]
    suspects = {row.id: [option for option in row.overrides if option not in cleared] for row in failing}
    proven = {option for options in suspects.values() if len(set(map(group_of, options))) == 1 for option in options}
    # An option is also at fault if it is the only suspect that all of several failing cells share.
    counts = Counter(option for options in suspects.values() for option in options)
    shared = [option for option, count in counts.items() if count == len(failing) > 1]
    proven.update(shared if len(set(map(group_of, shared))) == 1 else ())

    if cleared:
        for row in failing:
            assert row.diagnosis
            row.diagnosis.options = [option for option in suspects[row.id] if option in proven]
            if row.diagnosis.options:
                row.reason = f"{row.reason}; every cell with {row.diagnosis.options[-1]} fails"


def search_path(results: StudyResults, rows: dict[str, CellReport], winner: CellReport) -> list[SearchStep]:
    """The changes that led a search from the baseline to the winner. Empty if no search found it."""
    study = results.study
    steps = []
    row = winner
    parents = {cell.id: cell.parent for cell in study.cells}
    choices = {cell.id: cell.choice for cell in study.cells}
    while (parent := rows.get(parents.pop(row.id, None) or "")) and row.tokens_per_s and parent.tokens_per_s:
        before = study.defaults if choices[parent.id].is_script else choices[parent.id]
        change = " ".join(option for option in row.overrides if option not in before.overrides)
        steps.append(SearchStep(change, row.tokens_per_s, row.tokens_per_s / parent.tokens_per_s))
        row = parent
    start = "baseline" if "baseline" in row.roles else row.label
    return [SearchStep(start, row.tokens_per_s or 0, row.speedup or 1), *reversed(steps)] if steps else []


def pays_off_after_tokens(results: StudyResults, winner_id: str, baseline_id: str) -> float | None:
    """The number of tokens after which the winner's speed makes up for its slower start-up."""
    winner = results.by_cell[winner_id]
    baseline = results.by_cell.get(baseline_id, PENDING)
    if not (winner.speed and baseline.speed):
        return None
    extra_startup_s = _slow_start_s(winner) - _slow_start_s(baseline)
    saved_s = 1 / results.tokens_per_s(baseline_id) - 1 / results.tokens_per_s(winner_id)
    return extra_startup_s / saved_s if extra_startup_s > NOTICEABLE_S and saved_s > 0 else None


def _slow_start_s(result: Result) -> float:
    """Seconds spent loading, compiling and tuning: start-up plus the first pass, less those steps' warm time."""
    assert result.speed
    speed = result.speed
    warm_tokens = sum(speed.step_tokens) + speed.step_tokens[0]  # the checked step is about as large as any
    return (result.startup_s or 0) + sum(speed.first_pass_s) - warm_tokens / speed.tokens_per_s


def compare_repeats(results: StudyResults, rows: dict[str, CellReport], speeds: SpeedComparison) -> None:
    """Record whether a deterministic cell's two runs match (gradients, weights, losses), and the speed it costs."""
    by_overrides = {frozenset(row.overrides): row for row in rows.values() if row.competes}
    for row in by_overrides.values():
        first = results.by_cell.get(row.id)
        second = results.by_cell.get(row.id + REPEAT)
        if not (first and second and first.speed and second.speed):
            continue
        row.bit_exact = (first.fingerprints, first.speed.losses) == (second.fingerprints, second.speed.losses)
        other_options = frozenset(option for option in row.overrides if not option.startswith("deterministic="))
        without = by_overrides.get(other_options)
        if without and without is not row and without.tokens_per_s and row.tokens_per_s:
            ratio = speeds.ratio(row, without)
            row.determinism_cost = 1 - ratio.value
            row.determinism_cost_interval = (1 - ratio.high, 1 - ratio.low)


def warnings(
    results: StudyResults, report: WorkloadReport, settings: Settings, baseline_qualifies: bool
) -> Iterator[str]:
    """Warnings to read before trusting a workload's table. Each one names a remedy."""
    rows = report.cells
    baseline = report.cell(report.baseline)
    script = results.study.prepared.script
    if not baseline_qualifies and baseline.status not in ("pending", "skipped"):
        remedy = "" if script else "; baseline.<group>=<option> sets another baseline"
        yield f"THE BASELINE IS NOT ELIGIBLE: {baseline.reason}. Only the other cells can win{remedy}."
    yield from script.warnings if script else ()
    if script and report.estimate.loader_bound:
        yield (
            f"The data loader, not the {'GPU' if report.machine.kind is DeviceKind.cuda else 'model'}, sets the pace: "
            f"it needs {script.loader_s:.3g} s for a step's batches, longer than the winner needs for the step. "
            f"Raise dataloader_num_workers from {script.loader_workers}, or prepare the data beforehand."
        )
    yield from _about_the_check(report, settings.check)
    retimings = (results.result(cell) for cell in results.study.cells if cell.contenders)
    refusal = next((job.reason for job in retimings if job.status == "unsupported"), None)
    if report.awaiting_rematch and refusal:
        yield f"The leaders are close and could not be re-timed, so noise may have chosen among them: {refusal}."
    elif report.awaiting_rematch:
        yield (
            "The leaders are close and were not re-timed often enough, so noise may have chosen among them. "
            "Resume with timing.rematch_seconds above 0, and with --failed if a re-timing job failed."
        )
    speeds = ((row, results.by_cell[row.id].speed) for row in rows if row.competes and row.tokens_per_s)
    contended = [row.label for row, speed in speeds if speed and speed.crowded]
    if contended:
        yield (
            f"CPU contention slowed {len(contended)} of the timed cells (such as {contended[0]}), so their "
            "tokens/s may be far too low. Sweep on a quiet machine, or set OMP_NUM_THREADS to the cores that are free."
        )
    space = results.study.request.search
    if space and results.out_of_time():
        how = "repeat the command with a higher search.minutes, and this folder as hydra.sweep.dir"
        yield f"The search used up its {space.minutes:g} minutes. To go on, {how}."
    devices = {row.device for row in rows if row.tokens_per_s}
    if len(devices) > 1:
        yield (
            f"Cells were timed on different devices ({', '.join(sorted(map(str, devices)))}), and only those on "
            "one are ranked. Keep to one kind with CUDA_VISIBLE_DEVICES or launcher.constraint."
        )
    versions = [result.machine.versions for result in results.by_cell.values() if result.machine]
    mixed = sorted({name for each in versions for name in each if each[name] != versions[0].get(name)})
    if mixed:
        yield f"Cells ran with different versions of {', '.join(mixed)}. Give every node the same environment."
    for row in rows:
        result = results.by_cell.get(row.id)
        if result:
            yield from (f"{row.label}: {warning}" for warning in result.warnings)
            if result.speed and row.verdict == "equivalent" and not script and _new_shapes_keep_costing(result.speed):
                yield (
                    f"{row.label}: new shapes keep costing time, so on fresh data expect nearer "
                    f"{row.first_pass_tokens_per_s:,.0f} tokens/s. Raise timing.steps to see whether it settles."
                )


def _about_the_check(report: WorkloadReport, check: Check) -> Iterator[str]:
    for row in report.cells:
        if row.is_control_that_passed:
            yield f"A CONTROL PASSED: {row.label} should have been rejected. Tighten the check.* thresholds."
        elif "control" in row.roles and row.verdict != "different" and row.status != "pending":
            yield f"{row.label} shows nothing, since it was not fully checked: {row.reason or 'it has no twin'}."
        errors = row.errors if "yardstick" in row.roles else None
        if errors and check.factor * errors.grad > NOISY_LIMIT and check.min_cosine is None:
            yield (
                f"Plain bf16 is itself {errors.grad:.0%} from fp32, so little could fail the rounding check. "
                "Rely on the logic check, and raise step_tokens to average the noise down."
            )


def _new_shapes_keep_costing(speed: Speed) -> bool:
    """Whether even the later steps of the first pass were slow."""
    later = len(speed.first_pass_s) // 2
    first = sum(speed.first_pass_s[later:])
    settled = max(sum(one[later:]) for one in speed.passes_s)
    return later > 0 and first > max(NEW_SHAPE_RATIO * settled, settled + NEW_SHAPE_SECONDS)
