"""One cell's row of the report: what was measured, and whether it computes the reference's step."""

from sweeper.judge import equivalence
from sweeper.judge.evidence import Evidence
from sweeper.records.config import Check
from sweeper.records.manifest import Cell
from sweeper.records.report import CellReport, Seconds


def assess(cell: Cell, label: str, evidence: Evidence, check: Check) -> CellReport:
    result, choice = evidence.result(cell), cell.choice
    row = CellReport(cell.id, label, choice.name, cell.roles, choice.options, choice.overrides, result.status)
    row.reason, row.log_tail, row.proofs = result.reason, result.log_tail, result.proofs
    row.fingerprints = result.fingerprints
    row.seconds = Seconds(result.total_s, result.startup_s)
    row.device = result.machine.device if result.machine else None
    if result.status == "pending":
        row.reason = "it has not run yet"
    else:
        row.log = f"cells/{cell.id}/log.txt"
    if speed := result.speed:
        row.tokens_per_s, row.first_pass_tokens_per_s = speed.tokens_per_s, speed.first_pass_tokens_per_s
        row.padding, row.seconds.timed = speed.padding, speed.timed_s
    if memory := result.memory:
        row.peak_memory_gb, row.reserved_memory_gb = memory.allocated_gb, memory.reserved_gb
    if result.status == "ok" and "reference" not in cell.roles:
        _check(row, cell, evidence, check)
    return row


def _check(row: CellReport, cell: Cell, evidence: Evidence, check: Check) -> None:
    if obstacle := _obstacle(cell, evidence):
        row.reason = f"unchecked: {obstacle}"
        return
    distances = evidence.distances[cell.id]
    row.errors = equivalence.summarise(distances, check)
    if "yardstick" in cell.roles:
        return

    complaints = []
    twin = next(iter(evidence.twins(cell)), None)
    row.twin = twin.id if twin else None
    if twin and not _obstacle(twin, evidence):
        complaint = equivalence.logic(evidence.distances[twin.id], check)
        row.logic = "failed" if complaint else "passed"
        row.uncovered = list(evidence.result(twin).uncovered)
        if cell.choice.setup.kernels.fla:
            row.uncovered.append("fla's kernels were checked for rounding only")
        if complaint:
            complaints.append(f"logic check failed: in fp32, {complaint}")

    if twin is not cell and not complaints:
        yardstick = evidence.study.find("yardstick")
        assert yardstick, "planning adds one whenever a cell is not its own twin"
        if obstacle := _obstacle(yardstick, evidence, "the yardstick"):
            row.reason = f"unchecked: {obstacle}"
            return
        if complaint := equivalence.rounding(distances, evidence.distances[yardstick.id], check):
            complaints.append(f"rounding check failed: {complaint}")
    row.verdict = "different" if complaints else "equivalent"
    row.reason = next(iter(complaints), None)


def _obstacle(cell: Cell, evidence: Evidence, name: str = "it") -> str | None:
    """Why this cell cannot be held against the reference."""
    reference = evidence.study.find("reference")
    assert reference
    own, truth = evidence.result(cell), evidence.result(reference)
    if not truth.fingerprints:
        return f"the reference has no result ({truth.status})"
    if not own.fingerprints:
        return f"{name} has no result ({own.status})"
    if own.fingerprints.weights != truth.fingerprints.weights:
        return f"{name} started from other weights than the reference"
    if own.fingerprints.examples != truth.fingerprints.examples:
        return f"{name} saw other examples than the reference"
    if cell.id not in evidence.distances:
        return "the sketches are missing"
    if "yardstick" in cell.roles and evidence.distances[cell.id].non_finite:
        return "the yardstick or the reference holds NaN or inf"
    return equivalence.unusable(evidence.distances[cell.id])
