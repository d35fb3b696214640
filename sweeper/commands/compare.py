"""`sweeper compare`: show what changed between output folders."""

from pathlib import Path

from rich.console import Console

from sweeper.errors import BadInput
from sweeper.records import Folder, files
from sweeper.records.report import Comparison, WorkloadChange
from sweeper.report import outputs, wording
from sweeper.report.compare import Side, compare_sweeps
from sweeper.report.terminal import console, new_table, say, show_table, text


def compare(
    path: str, others: list[str], as_json: bool, html: str | None, threshold: float | None, speed_only: bool = False
) -> int:
    if speed_only and threshold is None:
        raise BadInput("--speed-only needs --threshold.")
    if threshold is not None and not 0 <= threshold < 1:
        raise BadInput(f"--threshold is a fraction from 0 to 1, such as 0.05 for 5%, not {threshold:g}.")
    first, *later = (Side.all_in(Folder(Path(each))) for each in (path, *others))
    sweeps = [compare_sweeps(first, other, threshold, speed_only) for other in later]
    cells = (cell for sweep in sweeps for workload in sweep.workloads for cell in workload.cells)
    comparison = Comparison(threshold, any(cell.regression for cell in cells), sweeps, speed_only)
    if html:
        try:
            files.write_bytes(Path(html), outputs.render_page("comparison.html", comparison=comparison).encode())
        except OSError as error:
            raise BadInput(f"{html} cannot be written: {error.strerror}.") from error
    if as_json:
        print(files.to_json(comparison), end="")
    else:
        _show(console(), comparison)
    return int(comparison.regressed)


def _show(out: Console, comparison: Comparison) -> None:
    for sweep in comparison.sweeps:
        for workload in sweep.workloads:
            say(out, f"{workload.name}: {sweep.before} -> {sweep.after}", "bold")
            _show_workload(out, workload)
        for name in sweep.unmatched:
            say(out, f"Only one of {sweep.before} and {sweep.after} has {name}.", "yellow")
    if comparison.threshold is not None:
        say(out, wording.regressions(comparison), "bold red" if comparison.regressed else "bold green")


def _show_workload(out: Console, workload: WorkloadChange) -> None:
    for difference in workload.differences:
        say(out, f"  {difference.what}: {difference.before or '-'} -> {difference.after or '-'}")
    if not workload.differences:
        say(out, "  The machine, the libraries, the weights and the data are the same.")
    table = new_table(*wording.CHANGE_COLUMNS, figures=wording.CHANGE_COLUMNS[1:5])
    for cell in workload.cells:
        table.add_row(*map(text, wording.change_row(cell)), style="red" if cell.regression else None)
    show_table(out, table)
    say(out, wording.winners(workload) + "\n")
