"""Printing to a terminal or a log. Users' text is only ever text: never markup, and never a control sequence."""

import re
import shlex
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sweeper.config import Check
from sweeper.judge.verdicts import labels
from sweeper.records import UNFINISHED, Report, Study, WorkloadReport
from sweeper.report import wording

PIPE_WIDTH = 400  # a log or a pipe has no edge to wrap at
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
STATUS_STYLES = {
    "equivalent": "green",
    "different": "red",
    "unchecked": "yellow",
    "provisional": "yellow",
    "unsupported": "dim",
    "skipped": "dim",
    "pending": "dim",
    **dict.fromkeys(("oom", "timeout", "crashed", "cancelled", "preempted", "lost"), "red"),
}
ROOM_FOR_REASONS = 140  # columns; in fewer, reasons go under the setups
LOG_LINES = 4


def console(stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = PIPE_WIDTH
    return made


def plain(content: str) -> str:
    return CONTROL.sub(lambda match: repr(match[0])[1:-1], content)


def text(content: str, style: str | None = None) -> Text:
    return Text(plain(content), style or "")


def say(out: Console, content: str, style: str | None = None) -> None:
    """Print a line without wrapping it, so that a path or a command can be copied."""
    out.print(text(content, style), soft_wrap=True)


def new_table(*headings: str, figures: tuple[str, ...] = ()) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        numeric = heading in figures
        table.add_column(text(heading), justify="right" if numeric else "left", no_wrap=numeric, overflow="fold")
    return table


def show_table(out: Console, table: Table) -> None:
    """Print a table without trailing spaces, which would clutter a log."""
    for segments in out.render_lines(table, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        out.print(line, soft_wrap=True)


def show(report: Report, folder: Path) -> None:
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
            say(out, f"To complete it: {shlex.join(['sweeper', 'resume', str(folder)])}", "yellow")
        say(out, f"Output: {folder}")
        say(out, wording.conclusion(workload), "bold green" if workload.winner else "bold red")
        if overrides := wording.overrides(workload):
            say(out, f"Overrides: {overrides}")
        for line in wording.whole_run(workload):
            say(out, line)
        if overrides and workload.command:
            place = folder / "workloads" / workload.id if report.workloads[1:] else folder
            say(out, f"To train with it: {shlex.join(['sweeper', 'run', str(place), '--', *workload.command])}", "bold")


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
