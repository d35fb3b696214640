"""Print the report and the dry-run plan in a terminal."""

import shlex
from pathlib import Path

from rich.console import Console
from rich.table import Table

from sweeper.config.settings import Check
from sweeper.judge.verdicts import labels
from sweeper.records.manifest import Study
from sweeper.records.report import Report, WorkloadReport
from sweeper.records.results import UNFINISHED
from sweeper.report import wording
from sweeper.report.console import STATUS_STYLES, console, new_table, say, show_table, text

ROOM_FOR_REASONS = 140  # columns; in fewer, reasons go under the setups
LOG_LINES = 4


def show(report: Report, folder: Path, overrides: list[str]) -> None:
    """Print the report. `overrides` are those given to `sweeper report`, repeated in the hint to resume."""
    out = console()
    for workload in report.workloads:
        say(out, "")
        say(out, wording.heading(workload), "bold")
        show_table(out, _table(workload, report.check, wide=out.width >= ROOM_FOR_REASONS))
        say(out, "")
        _show_failures(out, workload, folder)
        _show_search_path(out, workload)
        for finding in wording.findings(workload):
            say(out, finding)
        for note in workload.notes:
            say(out, f"Note: {note}", "dim")
        for warning in workload.warnings:
            say(out, f"Warning: {warning}", "yellow")
        if any(row.provisional or row.status in ("pending", *UNFINISHED) for row in workload.cells):
            say(out, f"To complete it: {shlex.join(['sweeper', 'resume', str(folder), *overrides])}", "yellow")
        say(out, f"Output: {folder}")
        say(out, wording.conclusion(workload), "bold green" if workload.winner else "bold red")
        if workload.winner:
            say(out, f"Overrides: {shlex.join(workload.cell(workload.winner).overrides)}")


def show_plan(studies: list[Study]) -> None:
    out = console()
    for study in studies:
        say(out, f"{study.name} on {study.prepared.machine.device or study.prepared.machine.kind}", "bold")
        table, names = new_table("cell", "roles", "overrides"), labels(study)
        for cell in study.cells:
            roles = ", ".join(cell.roles) + (f", if {cell.choice.when.equivalent} allows" if cell.choice.when else "")
            table.add_row(text(names[cell.id]), text(roles), text(" ".join(cell.choice.overrides)))
        show_table(out, table)
        for line in study.prepared.preview:
            say(out, line)
        for note in study.prepared.notes:
            say(out, f"Note: {note}", "dim")
    say(out, f"{sum(len(study.cells) for study in studies)} cells, and fp32 twins where the results need them.")


def _table(workload: WorkloadReport, check: Check, wide: bool) -> Table:
    figures = wording.number_columns(workload, check)
    table = new_table("setup", *figures, "verdict", *(["reason"] if wide else []), figures=tuple(figures))
    table.columns[1 + len(figures)].no_wrap = True
    for row in workload.cells:
        status, reason = wording.status_word(row), wording.reason(row, workload)
        title = text(wording.title(row))
        if reason and not wide:
            title.append_text(text(f"\n  {reason}", "dim"))
        table.add_row(
            title,
            *(describe(row) for describe in figures.values()),
            text(status, STATUS_STYLES.get(status)),
            *([text(reason)] if wide else []),
            style="bold" if row.id == workload.winner else None if row.competes else "dim",
        )
    return table


def _show_search_path(out: Console, workload: WorkloadReport) -> None:
    if workload.way:
        table = new_table("from baseline to winner", "tokens/s", "gain", figures=("tokens/s", "gain"))
        for step in workload.way:
            table.add_row(text(step.change), f"{step.tokens_per_s:,.0f}", f"{step.gain:.2f}x")
        show_table(out, table)
        say(out, "")


def _show_failures(out: Console, workload: WorkloadReport, folder: Path) -> None:
    for row in workload.cells:
        if row.log and row.status not in ("ok", "unsupported"):
            say(out, f"{row.label}: {row.status}. Its log is {folder / row.log}", "red")
            for line in (row.log_tail or "").splitlines()[-LOG_LINES:]:
                say(out, f"    {line}", "dim")
