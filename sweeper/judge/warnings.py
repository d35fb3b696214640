"""What a reader must know before trusting a workload's table. Each warning names a remedy."""

from collections.abc import Iterator

from sweeper.config.settings import Check, Settings
from sweeper.judge.evidence import Evidence
from sweeper.records.report import WorkloadReport
from sweeper.records.results import Speed

# Only past both of these is a slow first pass more than noise.
NEW_SHAPE_RATIO = 1.25
NEW_SHAPE_SECONDS = 0.5
NOISY_LIMIT = 0.5  # a rounding limit past which half a gradient could be wrong


def warnings(evidence: Evidence, report: WorkloadReport, settings: Settings, baseline_qualifies: bool) -> Iterator[str]:
    rows, baseline = report.cells, report.cell(report.baseline)
    if not baseline_qualifies and baseline.status != "pending":
        yield (
            f"THE BASELINE CANNOT STAY: {baseline.reason}. The winner is chosen among the other cells; "
            "baseline.<group>=<option> sets another baseline."
        )
    yield from _of_the_check(report, settings.check)
    if report.awaiting_rematch:
        yield (
            "The leaders are close and were not timed again often enough, so noise may have chosen among them. "
            "Resume with timing.rematch_seconds above 0, and with --failed if the rematch failed."
        )
    speeds = ((row, evidence.results[row.id].speed) for row in rows if row.competes and row.tokens_per_s)
    if crowded := [row.label for row, speed in speeds if speed and speed.crowded]:
        yield (
            f"Other work took the cores while {len(crowded)} of the cells were timed ({crowded[0]}, for one), so their "
            "tokens/s may be far too low. Sweep on a quiet machine, or set OMP_NUM_THREADS to the cores that are free."
        )
    if (space := evidence.study.request.search) and evidence.out_of_time():
        yield (
            f"The search used up its {space.minutes:g} minutes. "
            "Run it into this folder with more, and it tries any moves that are left."
        )
    if len(devices := {row.device for row in rows if row.tokens_per_s}) > 1:
        yield (
            f"Cells were timed on different devices ({', '.join(sorted(map(str, devices)))}), and only those on "
            "one are ranked. Keep to one kind with CUDA_VISIBLE_DEVICES or launcher.constraint."
        )
    stacks = [result.machine.versions for result in evidence.results.values() if result.machine]
    if mixed := sorted({name for stack in stacks for name in stack if stack[name] != stacks[0].get(name)}):
        yield f"Cells ran with different versions of {', '.join(mixed)}. Give every node the same environment."
    for row in rows:
        if result := evidence.results.get(row.id):
            yield from (f"{row.label}: {warning}" for warning in result.warnings)
            if result.speed and row.verdict == "equivalent" and _new_shapes_keep_costing(result.speed):
                yield (
                    f"{row.label}: new shapes keep costing time, so on fresh data expect nearer "
                    f"{row.first_pass_tokens_per_s:,.0f} tokens/s. Raise timing.steps to see whether it settles."
                )


def _of_the_check(report: WorkloadReport, check: Check) -> Iterator[str]:
    for row in report.cells:
        if row.is_control_that_passed:
            yield f"THE CHECK IS BLIND: {row.label} must be rejected, and passed. Tighten the check.* thresholds."
        elif "control" in row.roles and row.verdict != "different" and row.status != "pending":
            yield f"{row.label} shows nothing, since it was not fully checked: {row.reason or 'it has no twin'}."
        noisy = "yardstick" in row.roles and row.errors and check.factor * row.errors.grad > NOISY_LIMIT
        if noisy and row.errors and check.min_cosine is None:
            yield (
                f"Plain bf16 is itself {row.errors.grad:.0%} from fp32, so little could fail the rounding check. "
                "Rely on the logic check, and raise step_tokens to average the noise down."
            )


def _new_shapes_keep_costing(speed: Speed) -> bool:
    """Whether even the later steps of the first pass were slow."""
    later = len(speed.first_pass_s) // 2
    first, settled = sum(speed.first_pass_s[later:]), max(sum(one[later:]) for one in speed.passes_s)
    return later > 0 and first > max(NEW_SHAPE_RATIO * settled, settled + NEW_SHAPE_SECONDS)
