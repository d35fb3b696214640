"""What a lower precision would gain a script that trains in fp32. It is measured, and never chosen unasked."""

from collections.abc import Iterator

from sweeper.config import DeviceKind, Machine
from sweeper.judge.results import StudyResults
from sweeper.options.precision import Dtype, Precision
from sweeper.records import Cell, WorkloadReport

LOWER = {"bf16": Precision(Dtype.bf16), "fp16": Precision(Dtype.fp16), "tf32": Precision(Dtype.fp32, tf32=True)}


def to_preview(results: StudyResults, report: WorkloadReport) -> tuple[Cell, list[Precision]] | None:
    """The fastest equivalent setup, and the precisions to time it in. None if any precision has been asked for."""
    study = results.study
    script = study.prepared.script
    if not (script and script.precision.dtype is Dtype.fp32 and report.winner):
        return None
    candidates = {cell.id: cell for cell in study.cells if cell.competes and not cell.choice.is_script}
    if any(cell.choice.setup.precision != script.precision for cell in candidates.values()):
        return None
    equivalent = (row.id for row in report.cells if row.verdict == "equivalent")
    fastest = next((candidates[each] for each in (report.winner, *equivalent) if each in candidates), None)
    return (fastest, lower_than(script.precision, study.prepared.machine)) if fastest else None


def lower_than(precision: Precision, machine: Machine) -> list[Precision]:
    """The precisions below a script's fp32 that this machine has."""
    if machine.before_ampere:
        return [LOWER["fp16"]]
    has_tf32 = machine.kind is DeviceKind.cuda and not precision.tf32
    return [LOWER["bf16"], LOWER["tf32"]] if has_tf32 else [LOWER["bf16"]]


def advice_on_autocast(precision: Precision) -> list[str]:
    if not precision.keeps_wide_weights:
        return []
    return [
        f"The script has no autocast, so the weights that it trains multiply in fp32, outside the fused kernels. "
        f"precision={precision.dtype} lifts that."
    ]


def gains(results: StudyResults, report: WorkloadReport) -> dict[str, float]:
    """The speed of each lower precision's latest preview, as a multiple of the winner's."""
    winner = report.winner and results.by_cell[report.winner].speed
    found = {}
    if winner:
        for cell in results.study.cells:
            if "preview" in cell.roles and results.result(cell).speed:
                name = next(name for name, each in LOWER.items() if each == cell.choice.setup.precision)
                found[name] = results.tokens_per_s(cell.id) / results.tokens_per_s(str(report.winner))
    return found


def advice_on_copies(results: StudyResults, report: WorkloadReport) -> Iterator[str]:
    script = results.study.prepared.script
    winner = next((cell.choice for cell in results.study.cells if cell.id == report.winner), None)
    if not (script and winner and script.frozen_fp32_gb) or winner.is_script:
        return
    precision = winner.setup.precision
    if precision.mixed:
        saved_gb = script.frozen_fp32_gb * (1 if precision.copies else 0.5)
        yield (
            f"The script keeps its frozen weights in fp32, and they stay so. Loading the model in {precision.dtype} "
            f"would save {saved_gb:.2g} GB, and the time of casting them in each step."
        )
