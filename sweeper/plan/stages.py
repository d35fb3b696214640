"""What to run next, given the results so far."""

from dataclasses import replace

from sweeper.config import LogicScope, Settings
from sweeper.judge import precisions, too_large
from sweeper.judge.results import StudyResults
from sweeper.judge.study import assess_all, judge
from sweeper.plan import search
from sweeper.plan.cells import make_cell, make_retiming, make_sizing, make_yardstick
from sweeper.records import FAILED, Cell, CellReport, Study, WorkloadReport
from sweeper.records.report import Unfinished


def next_stage(results: StudyResults, settings: Settings) -> list[Cell]:
    """The cells to run next, some of which may be new to the study. Empty once the workload is settled."""
    study = results.study
    rows = assess_all(results, settings)
    if study.in_run or results.why_not_repeatable():
        return []
    pending = [cell for cell in study.cells if rows[cell.id].status == "pending"]
    if study.prepared.replayed and rows[study.cells[0].id].status != "ok":
        return [cell for cell in pending if "reference" in cell.roles]
    yardstick = study.yardstick
    if yardstick and yardstick.competes and rows[yardstick.id].status in (*FAILED, "unsupported"):
        return [make_yardstick(study)]  # which can make do with less memory
    ready = [cell for cell in pending if not cell.after or rows[cell.after].logic == "passed"]
    if ready:
        return ready

    awaited = {cell.after for cell in pending}
    due = [cell for cell in study.cells if cell.id in awaited or _needs_logic(cell, rows[cell.id], settings)]
    twins = _twins(due, rows, results)
    if pending:  # if a condition's twin could not run, its cell is still equivalent as far as anyone can tell
        return twins or [cell for cell in pending if rows[cell.after or ""].status == "ok"]
    if study.request.control_of:
        return twins
    report = judge(results, settings)
    moves = [] if results.out_of_time() else search.next_cells(results, report, settings)
    if study.is_search:
        unproven = _twin_of_leader(results, report, rows, moves)
        if unproven:
            return unproven
        if _has_beaten_baseline(report, settings):
            twins = _twins([cell for cell in due if "baseline" not in cell.roles], rows, results)
    if not yardstick and any(cell.choice.setup != cell.choice.setup.twin() for cell in moves):
        return [make_yardstick(study), *moves]  # as for channels-last in fp32, which rounds otherwise than its twin
    cells = moves or _last_checks(results, report, settings, twins)
    return cells or _sizing(results, report) or _previews(results, report, settings)


def why_unfinished(results: StudyResults, report: WorkloadReport, settings: Settings) -> Unfinished | None:
    """Why cells that could change the winner have not run, if there are any."""
    if results.study.in_run:
        return None if results.study.in_run.settled else "stopped"
    was_stopped = any(row.status in ("pending", "cancelled", "preempted") for row in report.cells)
    if was_stopped or any("preview" not in cell.roles for cell in next_stage(results, settings)):
        return "stopped"
    return "out_of_time" if results.out_of_time() and search.next_cells(results, report, settings) else None


def _twin_of_leader(
    results: StudyResults, report: WorkloadReport, rows: dict[str, CellReport], moves: list[Cell]
) -> list[Cell]:
    """A search builds only on a proven cell, so it has a winner whenever it is stopped. The baseline can wait."""
    leaders = {cell.parent for cell in moves} or [row.id for row in report.cells if row.provisional][:1]
    cells = [cell for cell in results.study.cells if cell.id in leaders and "baseline" not in cell.roles]
    return _twins([cell for cell in cells if not rows[cell.id].exceeds(report.memory_limit_gb)], rows, results)


def _has_beaten_baseline(report: WorkloadReport, settings: Settings) -> bool:
    """Whether the baseline would lose even if its twin passed."""
    interval = report.winner and report.cell(report.winner).speedup_interval
    return bool(interval and interval[0] > 1 + settings.select.min_gain)


def _previews(results: StudyResults, report: WorkloadReport, settings: Settings) -> list[Cell]:
    found = precisions.to_preview(results, report)
    if not found or results.out_of_time():
        return []
    fastest, lower = found
    choices = (replace(fastest.choice, name=None, when=None).with_option("precision", each) for each in lower)
    cells = (make_cell("preview", choice, results.study.prepared, settings.timing) for choice in choices)
    speed = results.result(fastest).speed
    assert speed
    # With an id of its own, since a later sweep may want the same setup as a candidate.
    previews = [replace(cell, id=f"preview-{cell.id}", give_up_s=search.give_up_s(speed)) for cell in cells]
    return [cell for cell in previews if cell.id not in results.by_cell]


def _sizing(results: StudyResults, report: WorkloadReport) -> list[Cell]:
    """If no setup fits, the job that measures what would. A user's command has batches that we cannot shorten."""
    cells = {cell.id: cell for cell in results.study.cells}
    prepared = results.study.prepared
    row = too_large.leanest(results, report)
    if not (row and report.memory_limit_gb) or prepared.script or row.processes > 1:
        return []
    job = make_sizing(cells[row.id], prepared, report.memory_limit_gb)
    return [] if job.id in cells else [job]


def _last_checks(results: StudyResults, report: WorkloadReport, settings: Settings, twins: list[Cell]) -> list[Cell]:
    """First the twins that are due anyway, which can rule leaders out; then re-timing, then the best leader's twin."""
    cells = {cell.id: cell for cell in results.study.cells}
    if report.awaiting_rematch and settings.timing.rematch_seconds:
        retiming = make_retiming([cells[cell_id] for cell_id in report.awaiting_rematch], results, settings.timing)
        if retiming.id not in cells:
            return twins or [retiming]
    leaders = [cells[row.id] for row in report.cells if row.provisional]
    # Down the ranking, one at a time, until one passes.
    twins += _twins(leaders, {row.id: row for row in report.cells}, results)[:1]
    return list({twin.id: twin for twin in twins}.values())


def _needs_logic(cell: Cell, row: CellReport, settings: Settings) -> bool:
    if cell.competes and (settings.check.logic is LogicScope.all or cell.choice.setup.runs_user_code):
        return True
    return ("baseline" in cell.roles or "control" in cell.roles) and row.verdict == "equivalent"


def _twins(cells: list[Cell], rows: dict[str, CellReport], results: StudyResults) -> list[Cell]:
    """The twins that these cells lack. A timed fp32 cell that failed is none: a twin can make do with less memory."""
    lacking = [
        cell
        for cell in cells
        if rows[cell.id].verdict != "unchecked"
        and rows[cell.id].logic == "not_run"
        and all(twin.timing for twin in results.twins(cell))
    ]
    twins = (make_cell("twin", cell.choice.twin(), results.study.prepared, timing=None) for cell in lacking)
    return list({twin.id: twin for twin in twins}.values())


def can_share_worker(cell: Cell, study: Study) -> bool:
    """Whether a search's cell can run in the process of another, since it changes nothing there that would stay."""
    prepared = study.prepared
    setup = cell.choice.setup
    workload = prepared.workload
    roles = {"reference", "yardstick", "baseline", "candidate", "twin", "preview"}
    has_users_code = setup.runs_user_code or workload.own_task or workload.optimizer._target_
    needs_own_imports = setup.deterministic or prepared.model.linear_attention or prepared.model.convolves
    is_plain = cell.processes == 1 and not (has_users_code or needs_own_imports)
    cannot_go_back = prepared.script and prepared.script.owns_loop
    return study.is_search and is_plain and not cannot_go_back and roles.issuperset(cell.roles)
