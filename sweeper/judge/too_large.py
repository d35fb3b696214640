"""What to say when no setup fits in memory: how long an example could be, and what would help."""

import math
from collections.abc import Iterator

from sweeper.config import AdapterKind, DeviceKind
from sweeper.judge.results import StudyResults
from sweeper.options.precision import Dtype
from sweeper.records import CellReport, WorkloadReport

MOMENTS_SAVED = 6  # bytes for each trainable parameter, when Adam's two moments take one each instead of four


def leanest(results: StudyResults, report: WorkloadReport) -> CellReport | None:
    """If memory alone keeps every setup from winning, the one that needs least. Of those that ran out, the last."""
    rows = [report.cell(cell.id) for cell in reversed(results.study.cells) if cell.competes]
    possible = [row for row in rows if row.status in ("oom", "pending") or (row.status == "ok" and not row.diagnosis)]
    if report.winner or not all(row.exceeds(report.memory_limit_gb) for row in possible):
        return None
    return min(possible, key=lambda row: row.peak_memory_gb or math.inf, default=None)


def longest_that_fits(results: StudyResults, report: WorkloadReport) -> int | None:
    """The longest example that the last sizing job fitted: zero if none, and None if there was no such job."""
    jobs = [results.result(cell) for cell in results.study.cells if "sizing" in cell.roles]
    if not (leanest(results, report) and report.memory_limit_gb and jobs and jobs[-1].status in ("ok", "oom")):
        return None
    peaks = jobs[-1].peaks_by_length
    first_over = min((length for length, gb in peaks.items() if gb > report.memory_limit_gb), default=math.inf)
    return max((length for length in peaks if length < first_over), default=0)


def advice(results: StudyResults, report: WorkloadReport) -> Iterator[str]:
    row = leanest(results, report)
    if not row:
        return
    need = f"needs {row.peak_memory_gb:.3g} GB" if row.peak_memory_gb else "ran out of memory"
    limit = f" in {report.memory_limit_gb:.3g} GB" if report.memory_limit_gb else ""
    facts = f"No setup fits{limit}. The leanest, {row.label}, {need}. {_about_length(results, report)}"
    yield f"{facts} What would help: {'; '.join(_remedies(results, report, row))}."


def _about_length(results: StudyResults, report: WorkloadReport) -> str:
    prepared = results.study.prepared
    length = report.longest_that_fits
    longest = f"The longest example has {prepared.lengths.longest:,} {report.unit}"
    if length is None:
        return f"{longest}."
    if not length:
        return f"{longest}, but no shorter one would fit either."
    if length >= prepared.lengths.longest:
        return f"{longest}, and fits alone: try budget={length}."
    keys = f"budget={length}" if prepared.workload.own_task else f"data.max_length={length} budget={length}"
    return f"{longest}, and one of {length:,} would fit: {keys}."


def _remedies(results: StudyResults, report: WorkloadReport, row: CellReport) -> Iterator[str]:
    prepared = results.study.prepared
    on_gpu = report.machine.kind is DeviceKind.cuda
    workload = prepared.workload
    model = prepared.model
    setup = next(cell.choice.setup for cell in results.study.cells if cell.id == row.id)
    if not results.study.request.search:
        yield f"+experiment=auto, which tries smaller budgets, {'offload, ' * on_gpu}tiling and fused kernels"
    if workload.command:
        yield "a lower maximum length in the script, or a smaller batch with more accumulation"
    if workload.adapter.kind is AdapterKind.full and not workload.own_task:
        yield f"{'LoRA' if workload.command else 'adapter=lora'}, which needs no gradients or moments of the model"
        if not (workload.optimizer.in_8_bits or workload.command or setup.offload.of_optimizer):
            yield f"optimizer=adamw-8bit, which saves about {MOMENTS_SAVED * model.parameters / 1e9:.2g} GB"
    elif not (workload.own_task or workload.command or workload.quantization.active):
        width = 4 if setup.precision.dtype is Dtype.fp32 else 2
        saved_gb = width * model.parameters / 1e9 - model.quantized_gb(width)
        if saved_gb > 0:
            yield f"quantization=nf4, which saves about {saved_gb:.2g} GB"
    if on_gpu and not (workload.command or workload.quantization.active):
        yield "parallel=fsdp, on more GPUs"
    has_room = row.peak_memory_gb and row.peak_memory_gb < (report.machine.memory_gb or 0)
    yield f"select.memory_gb={1.01 * (row.peak_memory_gb or 0):.3g}" if has_room else "a device with more memory"
