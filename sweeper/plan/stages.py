"""What to run next, given the results so far."""

from sweeper.config.settings import LogicScope, Settings
from sweeper.judge.results import StudyResults
from sweeper.judge.study import assess_all, judge
from sweeper.plan import search
from sweeper.plan.cells import make_rematch, make_twin
from sweeper.records.manifest import Cell
from sweeper.records.report import CellReport, WorkloadReport


def next_stage(evidence: StudyResults, settings: Settings) -> list[Cell]:
    """Nothing once the workload is settled. Some of the cells may be new to the study."""
    study, rows = evidence.study, assess_all(evidence, settings)
    pending = [cell for cell in study.cells if rows[cell.id].status == "pending"]
    if study.prepared.model.experts and rows[study.cells[0].id].status != "ok":  # the others need its routing
        return [cell for cell in pending if "reference" in cell.roles]
    if ready := [cell for cell in pending if not cell.after or rows[cell.after].logic == "passed"]:
        return ready

    awaited = {cell.after for cell in pending}
    due = [cell for cell in study.cells if cell.id in awaited or _needs_logic(cell, rows[cell.id], settings)]
    twins = _twins(due, rows, evidence)
    if pending:  # if a condition's twin could not run, its cell is still equivalent as far as anyone can tell
        return twins or [cell for cell in pending if rows[cell.after or ""].status == "ok"]
    if study.request.control_of:
        return twins
    report = judge(evidence, settings)
    moves = search.next_cells(evidence, report, settings)
    # A searched cell that failed its twin may have the fault from any move before it. From then on no cell is
    # climbed from, and no rematch is held for it, until its own twin has run.
    if any(cell.parent and rows[cell.id].logic == "failed" for cell in study.cells):
        leaders = {cell.parent for cell in moves} or [row.id for row in report.cells if row.provisional][:1]
        if first := _twins([cell for cell in study.cells if cell.id in leaders], rows, evidence):
            return first
    return moves or _last_checks(evidence, report, settings, twins)


def _last_checks(evidence: StudyResults, report: WorkloadReport, settings: Settings, twins: list[Cell]) -> list[Cell]:
    """Twins that are due anyway can thin the leaders out; a rematch then says whose twin is worth running."""
    cells = {cell.id: cell for cell in evidence.study.cells}
    if report.awaiting_rematch and settings.timing.rematch_seconds:
        rematch = make_rematch([cells[cell_id] for cell_id in report.awaiting_rematch], evidence, settings.timing)
        if rematch.id not in cells:
            return twins or [rematch]
    leaders = [cells[row.id] for row in report.cells if row.provisional]
    # Down the ranking, one at a time, until one passes.
    twins += _twins(leaders, {row.id: row for row in report.cells}, evidence)[:1]
    return list({twin.id: twin for twin in twins}.values())


def _needs_logic(cell: Cell, row: CellReport, settings: Settings) -> bool:
    if cell.competes and (settings.check.logic is LogicScope.all or cell.choice.setup.kernels.patch):
        return True
    return ("baseline" in cell.roles or "control" in cell.roles) and row.verdict == "equivalent"


def _twins(cells: list[Cell], rows: dict[str, CellReport], evidence: StudyResults) -> list[Cell]:
    """A timed fp32 cell that failed does not settle it: a twin can make do with less memory."""
    lacking = [
        cell
        for cell in cells
        if rows[cell.id].verdict != "unchecked"
        and rows[cell.id].logic == "not_run"
        and all(twin.timing for twin in evidence.twins(cell))
    ]
    return list({twin.id: twin for twin in (make_twin(cell, evidence.study.prepared) for cell in lacking)}.values())
