"""What to run next, given the results so far."""

from sweeper.judge.evidence import Evidence
from sweeper.judge.study import judge
from sweeper.plan.cells import make_twin
from sweeper.records.config import LogicScope, Settings
from sweeper.records.manifest import Cell
from sweeper.records.report import CellReport, WorkloadReport


def next_stage(evidence: Evidence, settings: Settings) -> list[Cell]:
    """Nothing once the workload is settled. Some of the cells may be new to the study."""
    report = judge(evidence, settings)
    rows = {row.id: row for row in report.cells}
    pending = [cell for cell in evidence.study.cells if rows[cell.id].status == "pending"]
    if ready := [cell for cell in pending if not cell.after or rows[cell.after].logic == "passed"]:
        return ready
    awaited = {cell.after for cell in pending}
    twins = {}
    for cell in evidence.study.cells:
        wanted = cell.id in awaited or _needs_logic(cell, rows[cell.id], settings.check.logic)
        if wanted and _can_have_twin(cell, rows[cell.id], evidence):
            twin = make_twin(cell, evidence.study.prepared)
            twins[twin.id] = twin
    for twin in _twin_of_leader(evidence, report):
        twins[twin.id] = twin
    # If a condition's twin could not run, its cell is still equivalent as far as anyone can tell.
    return list(twins.values()) or [cell for cell in pending if rows[cell.after or ""].status == "ok"]


def _needs_logic(cell: Cell, row: CellReport, scope: LogicScope) -> bool:
    if scope is LogicScope.all or cell.choice.setup.kernels.patch:
        return True
    return "baseline" in cell.roles and row.verdict == "equivalent"


def _twin_of_leader(evidence: Evidence, report: WorkloadReport) -> list[Cell]:
    """Down the ranking, one at a time, until one passes."""
    cells = {cell.id: cell for cell in evidence.study.cells}
    leaders = (row for row in report.cells if row.provisional and _can_have_twin(cells[row.id], row, evidence))
    leader = next(leaders, None)
    return [make_twin(cells[leader.id], evidence.study.prepared)] if leader else []


def _can_have_twin(cell: Cell, row: CellReport, evidence: Evidence) -> bool:
    """A timed fp32 cell that failed does not settle it: a twin can make do with less memory."""
    tried = any(not twin.timing for twin in evidence.twins(cell))
    return row.competes and row.verdict != "unchecked" and row.logic == "not_run" and not tried
