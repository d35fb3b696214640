"""Judging one workload."""

from sweeper.judge import selection, statistics
from sweeper.judge.evidence import Evidence
from sweeper.judge.labels import labels
from sweeper.judge.verdicts import assess
from sweeper.judge.warnings import warnings
from sweeper.records.config import Condition, Settings
from sweeper.records.report import CellReport, WorkloadReport

DEFAULT_MEMORY_SHARE = 0.9


def judge(evidence: Evidence, settings: Settings) -> WorkloadReport:
    study = evidence.study
    names = labels(study)
    rows = {cell.id: assess(cell, names[cell.id], evidence, settings.check) for cell in study.cells}
    baseline = next(row for row in rows.values() if "baseline" in row.roles)
    _add_speedups(evidence, rows, baseline)
    for cell in study.cells:
        row = rows[cell.id]
        if row.status == "pending" and cell.after and (why := _unmet(cell.choice.when, rows[cell.after])):
            row.status, row.reason = "skipped", why

    ranked = selection.rank(list(rows.values()))
    measured = (evidence.results[row.id].machine for row in (baseline, *ranked) if row.tokens_per_s)
    machine = next(filter(None, measured), study.prepared.machine)
    limit_gb = settings.select.memory_gb or (machine.memory_gb and DEFAULT_MEMORY_SHARE * machine.memory_gb)
    winner = selection.choose(ranked, baseline, limit_gb, settings.select.min_gain)
    for row in ranked:
        if row.provisional and row.twin and rows[row.twin].status != "pending":
            twin = rows[row.twin]
            row.reason = f"provisional: its twin could not run ({twin.status}: {twin.reason})"

    fits = limit_gb is None or (baseline.peak_memory_gb or 0) <= limit_gb
    return WorkloadReport(
        id=study.prepared.id,
        name=study.name,
        baseline=baseline.id,
        winner=winner.id if winner else None,
        speedup=winner.speedup if winner else None,
        memory_limit_gb=limit_gb,
        machine=machine,
        notes=study.prepared.notes,
        warnings=list(warnings(evidence, ranked, baseline, baseline.verdict == "equivalent" and fits)),
        cells=ranked,
    )


def _add_speedups(evidence: Evidence, rows: dict[str, CellReport], baseline: CellReport) -> None:
    speeds = {cell_id: result.speed for cell_id, result in evidence.results.items() if result.speed}
    if baseline.id not in speeds:
        return
    for cell_id, speed in speeds.items():
        if (row := rows[cell_id]) is baseline:
            row.speedup, row.speedup_interval = 1.0, (1.0, 1.0)
        elif row.device == baseline.device:
            ratio = statistics.speedup(speed, speeds[baseline.id])
            row.speedup, row.speedup_interval = ratio.value, (ratio.low, ratio.high)


def _unmet(condition: Condition | None, row: CellReport) -> str | None:
    """Why a conditional setup will not run; nothing while it still may."""
    if not condition or row.status == "pending":
        return None
    name, peak = condition.equivalent, row.peak_memory_gb or 0
    if row.verdict != "equivalent":
        return f"runs only if {name} is equivalent, and it is {row.verdict if row.status == 'ok' else row.status}"
    if condition.peak_under_gb and peak >= condition.peak_under_gb:
        return f"runs only if {name} peaks under {condition.peak_under_gb:g} GB, and it took {peak:.3g}"
    return None
