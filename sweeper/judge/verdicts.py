"""Build one cell's row of the report: its label, its measurements, and whether it matches the reference."""

from collections.abc import Iterator

from sweeper.config.settings import Check
from sweeper.judge import equivalence
from sweeper.judge.distances import summarise, without
from sweeper.judge.equivalence import Complaint
from sweeper.judge.evidence import Evidence, twin_of
from sweeper.judge.speed import share_of_peak
from sweeper.records.config.setup import Dtype
from sweeper.records.manifest import Cell, Study
from sweeper.records.report import CellReport, Diagnosis, Seconds
from sweeper.records.results import Distances

MANTISSA_BITS: dict[Dtype | None, int] = {Dtype.bf16: 7, Dtype.fp16: 10, Dtype.fp32: 23}


def assess(cell: Cell, label: str, evidence: Evidence, check: Check) -> CellReport:
    result, choice = evidence.result(cell), cell.choice
    row = CellReport(cell.id, label, choice.name, cell.roles, choice.options, choice.overrides, result.status)
    row.reason, row.log_tail, row.proofs = result.reason, result.log_tail, result.proofs
    row.fingerprints, row.processes = result.fingerprints, cell.processes
    row.seconds = Seconds(result.total_s, result.startup_s)
    row.device = result.machine.device if result.machine else None
    if result.status == "pending":
        row.reason = "it has not run yet"
    else:
        row.log = f"cells/{cell.id}/log.txt"
    if speed := result.speed:
        row.tokens_per_s, row.first_pass_tokens_per_s = speed.tokens_per_s, speed.first_pass_tokens_per_s
        row.padding, row.seconds.timed = speed.padding, speed.timed_s
        if speed.flops_per_token:
            row.share_of_peak = share_of_peak(speed.flops_per_token * speed.tokens_per_s / row.processes, row.device)
    if memory := result.memory:
        row.peak_memory_gb, row.reserved_memory_gb = memory.allocated_gb, memory.reserved_gb
    if result.status == "ok" and cell.is_judged:
        _check(row, cell, evidence, check)
    return row


def _check(row: CellReport, cell: Cell, evidence: Evidence, check: Check) -> None:
    def distances(of: Cell) -> Distances:
        return without(evidence.distances[of.id], check.exclude)

    if obstacle := _obstacle(cell, evidence) or equivalence.unusable(distances(cell)):
        row.reason = f"unchecked: {obstacle}"
        return
    exact = cell.choice.setup == twin_of(cell.choice.setup)
    row.errors = summarise(distances(cell), check, exact)
    if "yardstick" in cell.roles:
        return

    complaints: list[Complaint] = []
    twin = cell if exact else next(iter(evidence.twins(cell)), None)
    row.twin = twin.id if twin else None
    if twin and not _obstacle(twin, evidence):
        complaints += equivalence.logic(distances(twin), check)
        if twin is not cell and (leak := evidence.result(twin).faults.get("packing")):
            complaints.append(Complaint(leak, Diagnosis("packing")))
        row.logic = "failed" if complaints else "passed"
        row.uncovered = evidence.result(twin).uncovered + _uncovered(cell, evidence)

    if check.min_cosine is not None and not exact:
        complaints += equivalence.direction(distances(cell), check.min_cosine)
    elif not exact:
        yardstick = evidence.study.find("yardstick")
        assert yardstick, "planning adds one whenever a cell is not its own twin"
        if not (obstacle := _obstacle(yardstick, evidence, "the yardstick")):
            complaints += equivalence.rounding(distances(cell), distances(yardstick), check)
    complaints += _conduct(cell, evidence, check)

    complaints.sort(key=lambda complaint: complaint.diagnosis.check not in ("logic", "update"))  # the surest first
    if complaints:
        row.verdict, row.reason, row.diagnosis = "different", _reason(complaints[0]), complaints[0].diagnosis
        row.would_pass = _would_pass(complaints)
    elif obstacle:
        row.reason = f"unchecked: {obstacle}"
    else:
        row.verdict = "equivalent"


def _uncovered(cell: Cell, evidence: Evidence) -> list[str]:
    swapped = [f"{name} was held to its fp32 stand-in, not run in fp32" for name in evidence.result(cell).stand_ins]
    return swapped + ["fp8 products were checked for rounding only"] * cell.choice.setup.precision.fp8


def _conduct(cell: Cell, evidence: Evidence, check: Check) -> Iterator[Complaint]:
    """The baseline's losses count only if it runs no user's code, and trains as it should itself."""
    baseline, losses, finer_by = evidence.study.find("baseline"), None, 0
    if baseline and not baseline.choice.setup.kernels.patch:
        result = evidence.result(baseline)
        losses = None if any(equivalence.conduct(result, None, 0, check)) else result.speed
        own_bits, plain_bits = (MANTISSA_BITS[each.choice.setup.precision.dtype] for each in (cell, baseline))
        finer_by = own_bits - plain_bits
    return equivalence.conduct(evidence.result(cell), losses, finer_by, check)


def _reason(complaint: Complaint) -> str:
    found = complaint.diagnosis
    words = f"{found.check} check failed: {'in fp32, ' * (found.check == 'logic')}{complaint.words}"
    where = "" if found.layer is None else f", from layer {found.layer}"
    if found.direction == "forward":
        return f"{words}; the forward pass is off{where or ', after the last layer'}"
    return f"{words}; only the backward pass is off{where}" if found.direction else words


def _would_pass(complaints: list[Complaint]) -> list[str]:
    needed: dict[str, float] = {}
    for complaint in complaints:
        if not complaint.remedy:
            return []
        key, value = complaint.remedy
        needed[key] = max(value, needed.get(key, 0))
    return [f"check.{key}={1.01 * value:.3g}" for key, value in needed.items()]  # 1% up, to be past the rounding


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
    return None


def labels(study: Study) -> dict[str, str]:
    """Each cell is named by those of its settings in which the study's cells differ."""
    timed = [cell.choice.overrides for cell in study.cells if cell.competes]
    shared = set.intersection(*map(set, timed)) if timed else set()

    def label(cell: Cell) -> str:
        if cell.roles in (["reference"], ["yardstick"], ["rematch"]):
            return cell.roles[0]
        if "control" in cell.roles:
            return f"control: {cell.choice.name}"
        words = " ".join(word for word in cell.choice.overrides if word not in shared)
        words = words or f"precision={cell.choice.options['precision']}"
        if not cell.competes:
            return f"{cell.roles[0]}: {words}"
        return f"{cell.choice.name}: {words}" if cell.choice.name else words

    return {cell.id: label(cell) for cell in study.cells}


def labels_across(studies: list[Study]) -> dict[str, str]:
    """With the settings in which a cell's workload differs from the others in front."""
    shared = set.intersection(*(set(study.request.overrides) for study in studies))
    names: dict[str, str] = {}
    for study in studies:
        own = " ".join(word for word in study.request.overrides if word not in shared)
        names |= {cell_id: f"{own}: {label}" if own else label for cell_id, label in labels(study).items()}
    return names
