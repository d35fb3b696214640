"""Build one cell's row of the report: its label, its measurements, and whether it matches the reference."""

from collections.abc import Iterator

from sweeper.config import Check
from sweeper.judge import behaviour, equivalence
from sweeper.judge.distances import summarise, without
from sweeper.judge.equivalence import Failure
from sweeper.judge.results import PENDING, StudyResults
from sweeper.judge.selection import mfu
from sweeper.options.precision import Dtype
from sweeper.records import Cell, CellReport, Diagnosis, Distances, Result, Seconds, Study

MANTISSA_BITS: dict[Dtype | None, int] = {Dtype.bf16: 7, Dtype.fp16: 10, Dtype.fp32: 23}
PRECEDENCE = {"randomness": 0, "logic": 1, "update": 1}  # a cause before its effects, and the certain checks first


def assess(cell: Cell, label: str, results: StudyResults, check: Check) -> CellReport:
    result = results.result(cell)
    choice = cell.choice
    row = CellReport(cell.id, label, choice.name, cell.roles, choice.options, choice.overrides, result.status)
    row.reason = result.reason
    row.proofs = result.proofs
    if result.status not in ("ok", "unsupported"):
        row.log_tail = result.reason
    row.fingerprints = result.fingerprints
    row.processes = cell.processes
    row.left_out = result.left_out
    row.seconds = Seconds(result.total_s, result.startup_s)
    row.device = result.machine.device if result.machine else None
    if result.status == "pending":
        row.reason = "it has not run yet"
    elif not results.study.in_run:
        row.log = f"cells/{cell.id}/log.txt"
    speed = result.speed
    if speed:
        row.tokens_per_s = results.tokens_per_s(cell.id)
        row.first_pass_tokens_per_s = speed.first_pass_tokens_per_s
        row.padding = speed.padding
        row.seconds.timed = speed.timed_s
        row.losses = speed.losses
        if speed.generation_s_per_token and (script := results.study.prepared.script):
            row.generating_s = script.step_tokens * speed.generation_s_per_token
            row.training_s = script.step_tokens / row.tokens_per_s - row.generating_s
        if speed.flops_per_token:
            row.share_of_peak = mfu(speed.flops_per_token * row.tokens_per_s / row.processes, row.device)
    memory = result.memory
    if memory:
        row.peak_memory_gb = memory.allocated_gb
        row.reserved_memory_gb = memory.reserved_gb
        row.rank_peaks_gb = result.rank_peaks_gb
        row.host_memory_gb = memory.offloaded_gb or None
    if result.status == "ok" and results.study.in_run:  # no step runs before the start-up check has passed it
        row.verdict = "equivalent"
        row.logic = "passed"
    elif result.status == "ok" and cell.is_judged:
        _check(row, cell, results, check)
    return row


def _check(row: CellReport, cell: Cell, results: StudyResults, check: Check) -> None:
    def distances(of: Cell) -> Distances:
        return without(results.distances[of.id], check.exclude)

    why_unchecked = _why_unchecked(cell, results) or equivalence.unusable(distances(cell))
    if why_unchecked:
        row.reason = f"unchecked: {why_unchecked}"
        return
    exact = cell.choice.setup == cell.choice.setup.twin()
    row.errors = summarise(distances(cell), check, exact)
    if cell.roles == ["yardstick"]:
        return

    failures: list[Failure] = []
    twin = cell if exact else next(iter(results.twins(cell)), None)
    row.twin = twin.id if twin else None
    if cell.choice.is_script and not exact:  # the reference is its own step in fp32
        row.twin = results.study.cells[0].id
        row.logic = "passed"
    elif twin and not (_why_unchecked(twin, results) or left_out_of_twin(cell.id, twin.id, results)):
        failures += equivalence.logic(distances(twin), check)
        if twin is not cell:
            faults = results.result(twin).faults
            failures += (Failure(faults[name], Diagnosis(name)) for name in ("packing", "cache") if name in faults)
        failures += _behaviour_failures(twin, results, check)
        row.logic = "failed" if failures else "passed"
        row.uncovered = results.result(twin).uncovered + _uncovered(cell, results)

    if check.min_cosine is not None and not exact:
        failures += equivalence.direction(distances(cell), check.min_cosine)
    elif not exact:
        yardstick = results.study.yardstick
        why_unchecked = _why_unchecked(yardstick, results, "the yardstick") if yardstick else "it has no yardstick"
        if yardstick and not why_unchecked:
            failures += equivalence.rounding(distances(cell), distances(yardstick), check)
    failures += _runtime_failures(cell, results, check)
    if not exact:
        failures += _behaviour_failures(cell, results, check)

    failures.sort(key=lambda failure: PRECEDENCE.get(failure.diagnosis.check, len(PRECEDENCE)))
    if failures:
        row.verdict, row.reason, row.diagnosis = "different", _reason(failures[0]), failures[0].diagnosis
        row.would_pass = _would_pass(failures)
        drawn = _reference(results).randomness
        if drawn and drawn.undisabled and failures[0].diagnosis.tensors:
            row.reason += f"; the likely cause is that {drawn.undisabled} draws random numbers even with dropout off"
    elif why_unchecked:
        row.reason = f"unchecked: {why_unchecked}"
    else:
        row.verdict = "equivalent"


def left_out_of_twin(cell_id: str, twin_id: str, results: StudyResults) -> str | None:
    """An option that ran in the cell, but that the user's trainer left out of its twin."""
    own, twin = (results.by_cell.get(each, PENDING).left_out for each in (cell_id, twin_id))
    return next((f"{group}: {why}" for group, why in twin.items() if group not in own), None)


def _uncovered(cell: Cell, results: StudyResults) -> list[str]:
    kernels = results.result(cell).stand_ins
    swapped = [f"{name} was compared with its fp32 reference implementation, not run in fp32" for name in kernels]
    return swapped + ["fp8 matmuls were checked for rounding only"] * cell.choice.setup.precision.fp8


def _runtime_failures(cell: Cell, results: StudyResults, check: Check) -> Iterator[Failure]:
    """Run the runtime checks. The baseline's losses count only if it runs no user's code and passes them too."""
    baseline = results.study.find("baseline")
    losses = None
    finer_by = 0
    # A trainer's own step has so few examples that dropout's masks move its loss too much to show a drift.
    script = results.study.prepared.script
    too_noisy = script and script.own_step
    if baseline and not (baseline.choice.setup.runs_user_code or too_noisy):
        result = results.result(baseline)
        losses = None if any(equivalence.runtime_checks(result, None, 0, check)) else result.speed
        own_bits, plain_bits = (MANTISSA_BITS[each.choice.setup.precision.dtype] for each in (cell, baseline))
        finer_by = own_bits - plain_bits
    return equivalence.runtime_checks(results.result(cell), losses, finer_by, check)


def _behaviour_failures(cell: Cell, results: StudyResults, check: Check) -> Iterator[Failure]:
    own = results.result(cell)
    truth = _reference(results)
    yield from behaviour.randomness(own, truth, check)
    yield from behaviour.optimizer(own, truth, results.study.prepared.workload.optimizer, check)


def _reference(results: StudyResults) -> Result:
    reference = results.study.find("reference")
    assert reference
    return results.result(reference)


def _reason(failure: Failure) -> str:
    found = failure.diagnosis
    words = f"{found.check} check failed: {'in fp32, ' * (found.check == 'logic')}{failure.message}"
    where = "" if found.layer is None else f", from layer {found.layer}"
    if failure.in_loss:
        return f"{words}; the forward pass is off, in the loss"
    if found.direction == "forward":
        return f"{words}; the forward pass is off{where or ', after the last layer'}"
    return f"{words}; only the backward pass is off{where}" if found.direction else words


def _would_pass(failures: list[Failure]) -> list[str]:
    needed: dict[str, float] = {}
    for failure in failures:
        if not failure.passes_at:
            return []
        key, value = failure.passes_at
        needed[key] = max(value, needed.get(key, 0))
    return [f"check.{key}={1.01 * value:.3g}" for key, value in needed.items()]  # 1% more, in case .3g rounds down


def _why_unchecked(cell: Cell, results: StudyResults, name: str = "it") -> str | None:
    """Why this cell cannot be compared with the reference, or None if it can."""
    own = results.result(cell)
    truth = _reference(results)
    if not truth.fingerprints:
        return f"the reference has no result ({truth.status})"
    if not own.fingerprints:
        return f"{name} has no result ({own.status})"
    if own.fingerprints.weights != truth.fingerprints.weights:
        return f"{name} started from other weights than the reference"
    if own.fingerprints.examples != truth.fingerprints.examples:
        return f"{name} saw other examples than the reference"
    if cell.id not in results.distances:
        return "the sketches are missing"
    if "yardstick" in cell.roles and results.distances[cell.id].non_finite:
        return "the yardstick or the reference holds NaN or inf"
    return None


def labels(study: Study) -> dict[str, str]:
    """A short name per cell, made of the overrides that not all of the study's cells share."""
    timed = [cell.choice.overrides for cell in study.cells if cell.competes and not cell.choice.is_script]
    timed += [study.defaults.overrides] if study.prepared.script else []
    shared = set.intersection(*map(set, timed)) if timed else set()

    def label(cell: Cell) -> str:
        if cell.roles in (["reference"], ["yardstick"], ["rematch"], ["sizing"]):
            return cell.roles[0]
        if cell.choice.is_script:
            return "as written"
        if "control" in cell.roles:
            return f"control: {cell.choice.name}"
        words = " ".join(word for word in cell.choice.overrides if word not in shared)
        words = words or f"precision={cell.choice.options['precision']}"
        if not cell.competes:
            return f"{cell.roles[0]}: {words}"
        return f"{cell.choice.name}: {words}" if cell.choice.name else words

    return {cell.id: label(cell) for cell in study.cells}


def labels_across(studies: list[Study]) -> dict[str, str]:
    """Labels for several studies, each prefixed with the overrides that set its workload apart."""
    shared = set.intersection(*(set(study.request.overrides) for study in studies))
    names: dict[str, str] = {}
    for study in studies:
        own = " ".join(word for word in study.request.overrides if word not in shared)
        names |= {cell_id: f"{own}: {label}" if own else label for cell_id, label in labels(study).items()}
    return names
