"""A sweep's result and its plan on the terminal: the answer and the next command first, then the evidence."""

import shlex
import textwrap
from collections.abc import Iterator
from pathlib import Path

from rich.cells import set_cell_size
from rich.console import Console

from sweeper.config import Check
from sweeper.judge.verdicts import labels
from sweeper.records import UNFINISHED, CellReport, Report, Study, WorkloadReport
from sweeper.redaction import PLACEHOLDER
from sweeper.report import wording
from sweeper.report.terminal import STATUS_STYLES, console, new_table, plain, say, show_table, text, wrap

WIDTH = 100  # columns, unless --verbose
NARROWEST_SETUP = 28  # columns; a terminal with no room for that has to wrap the table itself
VERBOSE_COLUMNS = ("MFU", "grad error")


def show(report: Report, folder: Path, verbose: bool = False) -> None:
    out = _console(verbose)
    several = len(report.workloads) > 1
    for workload in report.workloads:
        if several:
            wrap(out, workload.name, "bold")
        _show_answer(out, workload, folder, several, verbose)
        say(out, "")
    for workload in report.workloads:
        wrap(out, wording.heading(workload), "bold")
        _show_cells(out, workload, report.check, verbose)
        say(out, "")
        _show_search_path(out, workload)
        _show_failures(out, workload, folder)
        for finding in wording.findings(workload, verbose):
            wrap(out, finding)
        for note in workload.notes:
            wrap(out, f"Note: {note}", "dim")
        if verbose and workload.winner:
            for proof in workload.cell(workload.winner).proofs:
                wrap(out, f"In the winner: {proof}", "dim")
    say(out, f"Output: {folder}")
    if not verbose:
        say(out, f"For every cell and figure: {_command('report', folder, '--verbose')}", "dim")


def show_plan(studies: list[Study], verbose: bool = False) -> None:
    out = _console(verbose)
    for study in studies:
        wrap(out, f"{study.name} on {study.prepared.machine.device or study.prepared.machine.kind}", "bold")
        table = new_table("cell", "roles", *["overrides"] * verbose)
        names = labels(study)
        for cell in study.cells:
            roles = ", ".join(cell.roles) + (f", if {cell.choice.when.equivalent} allows" if cell.choice.when else "")
            table.add_row(text(names[cell.id]), text(roles), *[text(" ".join(cell.choice.overrides))] * verbose)
        show_table(out, table)
        baseline = study.find("baseline")
        if baseline and not (verbose or baseline.choice.is_script):
            wrap(out, f"Baseline: {' '.join(baseline.choice.overrides)}")
        for line in study.prepared.preview:
            say(out, line)
        for note in study.prepared.notes:  # they warn of how the input was read
            say(console(stderr=True), f"Note: {note}", "dim")
    if any(study.prepared.script for study in studies):
        say(out, "This command can be tuned.", "green")
    say(out, f"{sum(len(study.cells) for study in studies)} cells, and fp32 twins where the results need them.")


def _console(verbose: bool) -> Console:
    out = console()
    if not verbose:
        out.width = min(out.width, WIDTH)
    return out


def _show_answer(out: Console, workload: WorkloadReport, folder: Path, one_of_several: bool, verbose: bool) -> None:
    colour = "green" if workload.winner else "red"
    if workload.unfinished:
        colour = "yellow"
    wrap(out, wording.conclusion(workload), f"bold {colour}")
    for line in _next_commands(workload, folder, one_of_several):
        say(out, line, "bold")
    if verbose and (overrides := wording.overrides(workload)):
        say(out, f"Overrides: {overrides}")
    for line in wording.whole_run(workload):
        wrap(out, line)
    for warning in workload.warnings:
        wrap(out, f"Warning: {warning}", "yellow")


def _next_commands(workload: WorkloadReport, folder: Path, one_of_several: bool) -> Iterator[str]:
    unfinished = workload.unfinished == "stopped" or any(
        row.provisional or row.status in ("pending", *UNFINISHED) for row in workload.cells
    )
    if unfinished and not workload.in_run:
        yield f"To complete it: {_command('resume', folder)}"
    if not workload.winner and not unfinished:
        yield f"To see why: {_command('report', folder, '--verbose')}"
    elif workload.winner and not workload.command:
        which = ["--workload", workload.id] * one_of_several
        yield f"To use it: {_command('export', folder, *which, '--to', 'flags' if workload.flags else 'trainer')}"
    elif wording.overrides(workload) or (workload.winner and PLACEHOLDER.search(" ".join(workload.command))):
        place = folder / "workloads" / workload.id if one_of_several else folder
        yield f"To train with it: {_command('run', place, '--', *workload.command)}"
    elif workload.winner:
        yield f"To train: {shlex.join(workload.command)}"


def _command(*words: object) -> str:
    return shlex.join(["sweeper", *map(str, words)])


def _show_cells(out: Console, workload: WorkloadReport, check: Check, verbose: bool) -> None:
    """The setups and controls. The cells that only serve the check are listed if they failed, or with `verbose`.

    The lines are laid out here because a reason runs under all columns, which rich's tables cannot do.
    """
    rows = [row for row in workload.cells if verbose or row.competes or "control" in row.roles or row.status != "ok"]
    columns = wording.number_columns(workload, check)
    shown = [
        [name, *map(describe, rows)] for name, describe in columns.items() if verbose or name not in VERBOSE_COLUMNS
    ]
    aligned = ([value.rjust(max(map(len, column))) for value in column] for column in shown)
    names, *figures = (f"  {'  '.join(line)}  " for line in zip(*aligned, strict=True))
    verdicts = [
        wording.winners_word(workload) if row.id == workload.winner else wording.status_word(row) for row in rows
    ]
    rest = len(names) + max(map(len, ["verdict", *verdicts]))

    heading = "setup"
    titles = list(map(wording.title, rows))
    room = max(NARROWEST_SETUP, out.width - rest)
    if max(map(len, titles)) > room and not (verbose or workload.command):
        heading = "setup, against the baseline"
        titles = [_difference(row, workload) for row in rows]
    width = min(room, max(len(plain(each)) for each in (heading, *titles)))
    say(out, f"{heading:{width}}{names}verdict", "bold")
    say(out, ("-" if out.options.ascii_only else "─") * (width + rest))
    for row, title, numbers, verdict in zip(rows, titles, figures, verdicts, strict=True):
        style = "bold" if row.id == workload.winner else None if row.competes else "dim"
        first, *more = textwrap.wrap(plain(title), width, subsequent_indent="  ", break_on_hyphens=False)
        line = text(set_cell_size(first, width) + numbers, style).append_text(text(verdict, STATUS_STYLES.get(verdict)))
        out.print(line, soft_wrap=True)
        for continued in more:
            say(out, continued, style)
        if row.reason and (verbose or not _is_plainly_slower(row, workload)):
            wrap(out, row.reason, "dim", indent=4)
        if row.id != workload.winner:  # whose own are among the findings
            wrap(out, wording.without_effect(row), "dim", indent=4)


def _difference(row: CellReport, workload: WorkloadReport) -> str:
    baseline = workload.cell(workload.baseline)
    words = " ".join(word for word in row.overrides if word not in baseline.overrides)
    if not (words and row.competes):
        return wording.title(row)
    return f"{row.name}: {words}" if row.name else words


def _is_plainly_slower(row: CellReport, workload: WorkloadReport) -> bool:
    """Whether the row's figures already say why it did not win."""
    if not (workload.winner and row.competes and row.verdict == "equivalent") or row.provisional:
        return False
    return (row.tokens_per_s or 0) < (workload.cell(workload.winner).tokens_per_s or 0)


def _show_search_path(out: Console, workload: WorkloadReport) -> None:
    if workload.way:
        rate = f"{workload.unit}/s"
        table = new_table("from baseline to winner", rate, "gain", figures=(rate, "gain"))
        for step in workload.way:
            table.add_row(text(step.change), f"{step.tokens_per_s:,.0f}", f"{step.gain:.2f}x")
        show_table(out, table)
        say(out, "")


def _show_failures(out: Console, workload: WorkloadReport, folder: Path) -> None:
    for row in workload.cells:
        if row.log and row.status not in ("ok", "unsupported"):
            wrap(out, f"{row.label}: {row.status}. Its log is", "red")
            say(out, f"  {folder / row.log}", "red")
