"""Judge one workload: assess its cells, choose the winner, and build its report."""

from collections.abc import Sequence

from sweeper.config import Settings
from sweeper.judge import findings, precisions, scaling, selection, too_large
from sweeper.judge.estimate import estimate
from sweeper.judge.results import PENDING, StudyResults
from sweeper.judge.selection import SpeedComparison
from sweeper.judge.verdicts import assess, labels, left_out_of_twin
from sweeper.options.prefix import dropout_advice
from sweeper.records import UNFINISHED, CellReport, Condition, WorkloadReport

DEFAULT_MEMORY_SHARE = 0.9
HELPERS = ("rematch", "repeat", "sizing", "preview")
UNLISTED = ("ok", "unsupported", "skipped")  # the statuses with which a helper is left out of the report


def judge(results: StudyResults, settings: Settings, controls: Sequence[StudyResults] = ()) -> WorkloadReport:
    """Build a workload's report. `controls` are the control studies, which change the workload and its reference."""
    study = results.study
    rows = assess_all(results, settings)
    baseline = next(row for row in rows.values() if "baseline" in row.roles)
    measured = (results.by_cell[row.id].machine for row in (baseline, *rows.values()) if row.tokens_per_s)
    machine = next(filter(None, measured), study.prepared.machine)
    limit_gb = settings.select.memory_gb or (machine.memory_gb and DEFAULT_MEMORY_SHARE * machine.memory_gb)

    speeds = SpeedComparison(results, baseline)
    eligible = selection.qualify(list(rows.values()), baseline, limit_gb)
    close = [] if study.in_run else speeds.too_close(eligible, settings.select.min_gain)
    speeds.apply_retimings(close)
    for row in rows.values():
        row.tokens_per_s_per_gpu = row.tokens_per_s and row.tokens_per_s / row.processes
        same_devices = (row.device, row.processes) == (baseline.device, baseline.processes)
        if row.tokens_per_s and baseline.tokens_per_s and same_devices:
            ratio = speeds.ratio(row, baseline)
            row.speedup = ratio.value
            row.speedup_interval = (ratio.low, ratio.high)
    for cell_id, against in scaling.efficiencies(results, rows.values(), limit_gb).items():
        rows[cell_id].scaling, rows[cell_id].scaling_against = against
    defaults = study.defaults.overrides if study.prepared.script else []
    if study.in_run:
        winner = selection.as_in_run(eligible, study.in_run.leader)
    else:
        winner = selection.choose(eligible, baseline, settings.select.min_gain, speeds.ratio, defaults)
    findings.blame_options(list(rows.values()))
    findings.compare_repeats(results, rows, speeds)
    _add_to_reasons(results, rows)

    control_rows = [row for other in controls for row in assess_all(other, settings).values()]
    listed = [row for row in rows.values() if row.roles[0] not in HELPERS or row.status not in UNLISTED]
    ranked = selection.rank(listed + [row for row in control_rows if "control" in row.roles or row.status != "ok"])
    report = WorkloadReport(
        id=study.prepared.id,
        name=study.name,
        baseline=baseline.id,
        winner=winner.id if winner else None,
        speedup=winner.speedup if winner else None,
        memory_limit_gb=limit_gb,
        machine=machine,
        notes=study.prepared.notes,
        warnings=[],
        cells=ranked,
        awaiting_rematch=[row.id for row in speeds.next_retiming(close, winner, settings)],
        blind=any(row.is_control_that_passed for row in ranked),
        unit=study.prepared.model.unit,
        way=findings.search_path(results, rows, winner) if winner else [],
        pays_off_after_tokens=findings.pays_off_after_tokens(results, winner.id, baseline.id) if winner else None,
        estimate=estimate(results, baseline, winner, settings.price_per_gpu_hour),
        command=study.prepared.workload.command,
    )
    report.lower_precisions = precisions.gains(results, report)
    if study.in_run:
        report.in_run = True
        report.lower_precisions = study.in_run.lower_precisions
        report.estimated_speedup = study.in_run.estimated_gain if report.winner == study.in_run.leader else None
    report.notes = [*report.notes, *precisions.advice_on_copies(results, report)]
    accepts_dropout = any(choice.setup.prefix.with_dropout for choice in study.request.choices)
    if study.is_search and study.prepared.has_dropout and not accepts_dropout:
        report.notes += dropout_advice(study.prepared.prefix_gain)
    report.longest_that_fits = too_large.longest_that_fits(results, report)
    report.warnings = list(too_large.advice(results, report))
    report.warnings += findings.warnings(results, report, settings, any(row is baseline for row in eligible))
    return report


def assess_all(results: StudyResults, settings: Settings) -> dict[str, CellReport]:
    names = labels(results.study)
    rows = {cell.id: assess(cell, names[cell.id], results, settings.check) for cell in results.study.cells}
    reference = rows[results.study.cells[0].id]
    lacking = None if reference.status in ("ok", "pending", *UNFINISHED) else results.study.prepared.replayed
    for cell in results.study.cells:
        row = rows[cell.id]
        if row.status == "pending" and lacking:
            row.status = "skipped"
            row.reason = f"it needs the {lacking} of the reference, which has no result ({reference.status})"
        elif row.status == "pending" and cell.after and (why := _unmet(cell.choice.when, rows[cell.after])):
            row.status = "skipped"
            row.reason = why
    return rows


def _add_to_reasons(results: StudyResults, rows: dict[str, CellReport]) -> None:
    for row in rows.values():
        if row.provisional and row.twin and (twin := rows[row.twin]).status != "pending":
            why = left_out_of_twin(row.id, twin.id, results) or f"{twin.status}: {twin.reason}"
            row.reason = f"provisional: its twin could not run ({why})"
        if row.reason and (speed := results.by_cell.get(row.id, PENDING).speed) and speed.stopped_early:
            row.reason += "; stopped early, so its speed is projected from its first step"


def _unmet(condition: Condition | None, row: CellReport) -> str | None:
    """Why a conditional setup will not run, or None while it still may."""
    if not condition or row.status == "pending":
        return None
    name = condition.equivalent
    peak = row.peak_memory_gb or 0
    if row.verdict != "equivalent":
        return f"runs only if {name} is equivalent, and it is {row.verdict if row.status == 'ok' else row.status}"
    if condition.peak_under_gb and peak >= condition.peak_under_gb:
        return f"runs only if {name} peaks under {condition.peak_under_gb:g} GB, and it took {peak:.3g}"
    return None
