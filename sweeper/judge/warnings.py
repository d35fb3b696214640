"""Warnings to read before trusting a workload's table. Each one names a remedy."""

from collections.abc import Iterator

from sweeper.config.settings import Check, Settings
from sweeper.judge.results import StudyResults
from sweeper.records.report import WorkloadReport
from sweeper.records.results import Speed

# A slow first pass counts as more than noise only if it exceeds both of these.
NEW_SHAPE_RATIO = 1.25
NEW_SHAPE_SECONDS = 0.5
NOISY_LIMIT = 0.5  # above this rounding limit, a gradient could be half wrong and pass


def warnings(
    results: StudyResults, report: WorkloadReport, settings: Settings, baseline_qualifies: bool
) -> Iterator[str]:
    rows, baseline = report.cells, report.cell(report.baseline)
    if not baseline_qualifies and baseline.status != "pending":
        yield (
            f"THE BASELINE IS NOT ELIGIBLE: {baseline.reason}. The winner is chosen among the other cells; "
            "baseline.<group>=<option> sets another baseline."
        )
    yield from _about_the_check(report, settings.check)
    if report.awaiting_rematch:
        yield (
            "The leaders are close and were not re-timed often enough, so noise may have chosen among them. "
            "Resume with timing.rematch_seconds above 0, and with --failed if a re-timing job failed."
        )
    speeds = ((row, results.by_cell[row.id].speed) for row in rows if row.competes and row.tokens_per_s)
    if contended := [row.label for row, speed in speeds if speed and speed.crowded]:
        yield (
            f"CPU contention slowed {len(contended)} of the timed cells (such as {contended[0]}), so their "
            "tokens/s may be far too low. Sweep on a quiet machine, or set OMP_NUM_THREADS to the cores that are free."
        )
    if (space := results.study.request.search) and results.out_of_time():
        yield f"The search used up its {space.minutes:g} minutes. To go on, rerun into this folder with more minutes."
    if len(devices := {row.device for row in rows if row.tokens_per_s}) > 1:
        yield (
            f"Cells were timed on different devices ({', '.join(sorted(map(str, devices)))}), and only those on "
            "one are ranked. Keep to one kind with CUDA_VISIBLE_DEVICES or launcher.constraint."
        )
    versions = [result.machine.versions for result in results.by_cell.values() if result.machine]
    if mixed := sorted({name for each in versions for name in each if each[name] != versions[0].get(name)}):
        yield f"Cells ran with different versions of {', '.join(mixed)}. Give every node the same environment."
    for row in rows:
        if result := results.by_cell.get(row.id):
            yield from (f"{row.label}: {warning}" for warning in result.warnings)
            if result.speed and row.verdict == "equivalent" and _new_shapes_keep_costing(result.speed):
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
    first, settled = sum(speed.first_pass_s[later:]), max(sum(one[later:]) for one in speed.passes_s)
    return later > 0 and first > max(NEW_SHAPE_RATIO * settled, settled + NEW_SHAPE_SECONDS)
