"""Match two sweeps' cells by setup, and find what changed."""

from dataclasses import dataclass
from typing import Any, Self

from sweeper import statistics
from sweeper.errors import BadInput
from sweeper.judge import distances
from sweeper.judge.results import StudyResults
from sweeper.judge.study import judge
from sweeper.records import CellReport, Folder, Sketches, WorkloadReport, files
from sweeper.records.report import CellChange, Difference, SweepChange, WorkloadChange
from sweeper.report.outputs import gather
from sweeper.report.wording import status_word


@dataclass
class Side:
    """One workload of one sweep."""

    folder: Folder
    results: StudyResults
    report: WorkloadReport

    @classmethod
    def all_in(cls, folder: Folder) -> list[Self]:
        manifest = folder.read_manifest()
        gathered = [gather(folder, study) for study in manifest.studies if not study.request.control_of]
        return [cls(folder, results, judge(results, manifest.settings)) for results in gathered]

    def by_setup(self) -> dict[str, CellReport]:
        """Rows by setup digest, plus the reference: if its gradient moved, a library changed the maths."""
        setups = {cell.id: files.digest(cell.choice.setup) for cell in self.results.study.cells}
        rows = {setups[row.id]: row for row in self.report.cells if row.competes}
        return rows | {"reference": next(row for row in self.report.cells if "reference" in row.roles)}

    def winner_overrides(self) -> str | None:
        return " ".join(self.report.cell(self.report.winner).overrides) if self.report.winner else None

    def facts(self) -> dict[str, Any]:
        machine, prepared = self.report.machine, self.results.study.prepared
        weights = next((row.fingerprints.weights for row in self.report.cells if row.fingerprints), None)
        hardware = {"device": machine.device, "driver": machine.driver}
        inputs = {"commit": machine.commit, "weights": weights, "data": prepared.examples}
        return hardware | machine.versions | inputs | files.flatten(prepared.workload)


def compare_sweeps(before: list[Side], after: list[Side], threshold: float | None) -> SweepChange:
    """Compare workloads of the same name. If each sweep has only one, they are compared whatever their names."""
    change = SweepChange(str(before[0].folder.path), str(after[0].folder.path))
    later = {side.report.name: side for side in after}
    if len(before) == len(after) == 1:
        later = {before[0].report.name: after[0]}
    for side in before:
        if other := later.pop(side.report.name, None):
            change.workloads.append(_workload(side, other, threshold))
        else:
            change.unmatched.append(side.report.name)
    change.unmatched += later
    pairs = (cell for workload in change.workloads for cell in workload.cells if cell.before and cell.after)
    if threshold is not None and not any(cell.before and cell.before.competes for cell in pairs):
        raise BadInput(f"{change.before} and {change.after} have no setup in common, so no regression could show.")
    return change


def _workload(before: Side, after: Side, threshold: float | None) -> WorkloadChange:
    old, new = before.facts(), after.facts()
    differences = [
        Difference(key, *(None if side.get(key) is None else str(side[key]) for side in (old, new)))
        for key in old | new
        if old.get(key) != new.get(key)
    ]
    old_rows, new_rows = before.by_setup(), after.by_setup()
    cells = []
    for setup, row in (old_rows | new_rows).items():
        cell = CellChange(row.label, old_rows.get(setup), new_rows.get(setup))
        _measure(cell, before, after)
        if threshold is not None:
            cell.regression = _regression(cell, before.report.winner, threshold)
        cells.append(cell)
    winners = before.report.winner, after.report.winner
    was, now = before.winner_overrides(), after.winner_overrides()
    same = any(c.before and c.after and (c.before.id, c.after.id) == winners for c in cells)
    return WorkloadChange(after.report.name, differences, was, now, not same and was != now, cells)


def _measure(cell: CellChange, before: Side, after: Side) -> None:
    if not (cell.before and cell.after and cell.before.fingerprints and cell.after.fingerprints):
        return
    old, new = before.results.by_cell[cell.before.id], after.results.by_cell[cell.after.id]
    if old.speed and new.speed:
        ratio = statistics.speedup(new.speed, old.speed, after.report.machine.kind)
        cell.speed_ratio, cell.speed_interval = ratio.value, (ratio.low, ratio.high)
        cell.crowded = old.speed.crowded or new.speed.crowded
    if old.memory and new.memory:
        cell.memory_ratio = new.memory.allocated_gb / old.memory.allocated_gb
    was, now = cell.before.fingerprints, cell.after.fingerprints
    paths = after.folder.cell(cell.after.id).sketches, before.folder.cell(cell.before.id).sketches
    if (was.weights, was.examples) == (now.weights, now.examples) and all(path.exists() for path in paths):
        apart = distances.measure(Sketches.read(paths[0]), Sketches.read(paths[1]), [now.gradients, was.gradients])
        cell.grad_distance = None if apart.non_finite else distances.grad_error(apart)


def _regression(cell: CellChange, old_winner: str | None, threshold: float) -> str | None:
    if not cell.before or cell.before.verdict != "equivalent":
        return None
    if not cell.after:
        return "the winner was not run again" if cell.before.id == old_winner else None
    if cell.after.verdict != "equivalent":
        return f"was equivalent, and is {status_word(cell.after)}"
    if cell.speed_ratio and cell.speed_interval and cell.speed_ratio < 1 - threshold and cell.speed_interval[1] < 1:
        return f"{1 - cell.speed_ratio:.0%} slower"
    if cell.memory_ratio and cell.memory_ratio > 1 + threshold:
        return f"{cell.memory_ratio - 1:.0%} more memory"
    return None
