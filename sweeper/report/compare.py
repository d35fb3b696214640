"""Match two sweeps' cells by setup, and find what changed."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from sweeper import statistics
from sweeper.config import Check
from sweeper.errors import BadInput
from sweeper.judge import distances
from sweeper.judge.results import StudyResults
from sweeper.judge.study import judge
from sweeper.records import CellReport, Folder, Sketches, WorkloadReport, files
from sweeper.records.report import CellChange, Difference, SweepChange, WorkloadChange
from sweeper.report.outputs import gather
from sweeper.report.wording import status_word

ROUTING_SLACK = 0.02  # even in fp32, another machine may break a router's near-ties the other way


@dataclass
class Side:
    """One workload of one sweep."""

    folder: Folder
    results: StudyResults
    report: WorkloadReport
    check: Check

    @classmethod
    def all_in(cls, folder: Folder) -> list[Self]:
        manifest = folder.read_manifest()
        gathered = [gather(folder, study) for study in manifest.studies if not study.request.control_of]
        return [cls(folder, each, judge(each, manifest.settings), manifest.settings.check) for each in gathered]

    def by_setup(self) -> dict[str, CellReport]:
        """Rows by setup digest, plus the reference: if its gradient moved, a library changed the maths."""
        setups = {cell.id: files.digest(cell.choice.setup) for cell in self.results.study.cells}
        rows = {setups[row.id]: row for row in self.report.cells if row.competes}
        reference = next((row for row in self.report.cells if "reference" in row.roles), None)
        return rows | {"reference": reference} if reference else rows

    def winner_overrides(self) -> str | None:
        return " ".join(self.report.cell(self.report.winner).overrides) if self.report.winner else None

    def grad_limit(self, row: CellReport) -> float:
        """How far a correct rerun's gradient may be from this cell's. Each run may be off by the rounding limit."""
        study = self.results.study
        check = self.check
        setup = next(cell.choice.setup for cell in study.cells if cell.id == row.id)
        yardsticks = [each for each in self.report.cells if "yardstick" in each.roles and setup != setup.twin()]
        rounding = max((each.errors.grad for each in (row, *yardsticks) if each.errors), default=0)
        slack = max(check.grad_slack, 2 * check.logic_tolerance, ROUTING_SLACK * study.prepared.model.experts)
        return 2 * check.factor * rounding + slack

    def facts(self) -> dict[str, Any]:
        machine = self.report.machine
        prepared = self.results.study.prepared
        weights = next((row.fingerprints.weights for row in self.report.cells if row.fingerprints), None)
        hardware = {"device": machine.device, "driver": machine.driver}
        inputs = {"commit": machine.commit, "weights": weights, "data": prepared.examples}
        return hardware | machine.versions | inputs | files.flatten(prepared.workload)


def compare_sweeps(
    before: list[Side], after: list[Side], threshold: float | None, speed_only: bool = False
) -> SweepChange:
    """Compare workloads of the same name. If each sweep has only one, they are compared whatever their names."""
    change = SweepChange(str(before[0].folder.path), str(after[0].folder.path))
    later = {side.report.name: side for side in after}
    if len(before) == len(after) == 1:
        later = {before[0].report.name: after[0]}
    for side in before:
        other = later.pop(side.report.name, None)
        if other:
            change.workloads.append(_workload(side, other, threshold, speed_only))
        else:
            change.unmatched.append(side.report.name)
    change.unmatched += later
    pairs = (cell for workload in change.workloads for cell in workload.cells if cell.before and cell.after)
    if threshold is not None and not any(cell.before and cell.before.verdict == "equivalent" for cell in pairs):
        raise BadInput(
            f"{change.before} and {change.after} have no setup in common that is equivalent in the first, "
            "so no regression could show."
        )
    return change


def _workload(before: Side, after: Side, threshold: float | None, speed_only: bool) -> WorkloadChange:
    old = before.facts()
    new = after.facts()
    differences = [
        Difference(key, *(None if side.get(key) is None else str(side[key]) for side in (old, new)))
        for key in old | new
        if old.get(key) != new.get(key)
    ]
    old_rows = before.by_setup()
    new_rows = after.by_setup()
    cells = []
    for setup, row in (old_rows | new_rows).items():
        cell = CellChange(row.label, old_rows.get(setup), new_rows.get(setup))
        _measure(cell, before, after)
        if threshold is not None:
            cell.regression = _regression(cell, before.report.winner, threshold, speed_only)
        cells.append(cell)
    winners = before.report.winner, after.report.winner
    was = before.winner_overrides()
    now = after.winner_overrides()
    same = any(c.before and c.after and (c.before.id, c.after.id) == winners for c in cells)
    return WorkloadChange(after.report.name, differences, was, now, not same and was != now, cells)


def _measure(cell: CellChange, before: Side, after: Side) -> None:
    if not (cell.before and cell.after and cell.before.status == cell.after.status == "ok"):
        return
    old = before.results.by_cell[cell.before.id]
    new = after.results.by_cell[cell.after.id]
    if old.speed and new.speed:
        ratio = statistics.speedup(new.speed, old.speed, after.report.machine.kind)
        cell.speed_ratio = ratio.value
        cell.speed_interval = (ratio.low, ratio.high)
        cell.crowded = old.speed.crowded or new.speed.crowded
    if old.memory and new.memory:
        cell.memory_ratio = new.memory.allocated_gb / old.memory.allocated_gb
    was = cell.before.fingerprints
    now = cell.after.fingerprints
    if was and now and (was.weights, was.examples) == (now.weights, now.examples):
        cell.grad_limit = before.grad_limit(cell.before)
        paths = after.folder.cell(cell.after.id).sketches, before.folder.cell(cell.before.id).sketches
        with suppress(BadInput):  # a limit without a distance fails the gate
            apart = distances.measure(Sketches.read(paths[0]), Sketches.read(paths[1]), [now.gradients, was.gradients])
            apart = distances.without(apart, before.check.exclude)
            cell.grad_distance = None if apart.non_finite else distances.grad_error(apart)


def _regression(cell: CellChange, old_winner: str | None, threshold: float, speed_only: bool) -> str | None:
    if cell.before and "reference" in cell.before.roles:
        return None if speed_only else _gradient_change(cell)
    if not cell.before or cell.before.verdict != "equivalent":
        return None
    if not cell.after:
        return "the winner was not run again" if cell.before.id == old_winner else None
    if cell.after.verdict != "equivalent" and not (speed_only and cell.speed_ratio):
        return f"was equivalent, and is {status_word(cell.after)}"
    if cell.speed_ratio and cell.speed_interval and cell.speed_ratio < 1 - threshold and cell.speed_interval[1] < 1:
        return f"{1 - cell.speed_ratio:.0%} slower"
    if speed_only:
        return None
    if cell.memory_ratio and cell.memory_ratio > 1 + threshold:
        return f"{cell.memory_ratio - 1:.0%} more memory"
    return _gradient_change(cell)


def _gradient_change(cell: CellChange) -> str | None:
    if cell.grad_limit is None:
        return None
    if cell.grad_distance is None:
        return "its gradients cannot be compared: a sketch is missing, damaged or not finite"
    moved = cell.grad_distance > cell.grad_limit
    return f"its gradient moved by {cell.grad_distance:.2g} (limit {cell.grad_limit:.2g})" if moved else None
