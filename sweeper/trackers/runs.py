"""The runs that a sweep becomes, in no tracker's own terms."""

import math
import shlex
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from sweeper.records import UNFINISHED, CellReport, Folder, Report, WorkloadReport, files

MEASURES = ("tokens_per_s", "tokens_per_s_per_gpu", "scaling", "speedup", "peak_memory_gb", "padding")


@dataclass
class Run:
    key: str  # the same each time the sweep is logged: a cell's id, or "report"
    name: str
    params: dict[str, str]  # these never change for a key
    tags: dict[str, str]
    metrics: dict[str, float]
    losses: list[float] = field(default_factory=list)
    failed: bool = False
    attempt: str = ""  # changes when what was logged no longer holds: a cell ran again, or a winner is gone
    files: list[str] = field(default_factory=list)  # to upload; relative to the folder

    @property
    def digest(self) -> str:
        return files.digest(self)


def runs_of(folder: Folder) -> list[Run]:
    """The report's run first, then one for each cell that has ended."""
    report = files.read(folder.report_json, Report)
    ended = [
        (row, workload)
        for workload in report.workloads
        for row in workload.cells
        if row.status not in ("pending", "skipped", *UNFINISHED)
    ]
    return [_of_report(report, folder), *(_of_cell(*pair) for pair in ended)]


def _of_report(report: Report, folder: Folder) -> Run:
    tags = {"command": shlex.join(["sweeper", *report.command])}
    metrics: dict[str, float] = {}
    for workload in report.workloads:
        prefix = f"{workload.id}." if report.workloads[1:] else ""
        winner = workload.cell(workload.winner) if workload.winner else None
        tags[f"{prefix}workload"] = workload.name
        tags[f"{prefix}winner"] = " ".join(winner.overrides) if winner else "none"
        if workload.unfinished:
            tags[f"{prefix}unfinished"] = workload.unfinished
        if winner:
            metrics |= _numbers({key: getattr(winner, key) for key in MEASURES}, f"{prefix}winner.")
            metrics |= _numbers(msgspec.to_builtins(workload.estimate), f"{prefix}estimate.")
    paths: list[Path] = [folder.report_html, folder.report_json, folder.report_csv, *sorted(folder.winners())]
    uploads = [str(path.relative_to(folder.path)) for path in paths]
    name = "; ".join(workload.name for workload in report.workloads)
    tags["report"] = files.digest(report)  # so that any change in it is uploaded
    return Run("report", name, {}, tags, metrics, attempt=files.digest(uploads), files=uploads)


def _of_cell(row: CellReport, workload: WorkloadReport) -> Run:
    tags = {
        "workload": workload.name,
        "overrides": " ".join(row.overrides),
        "roles": " ".join(row.roles),
        "winner": str(row.id == workload.winner).lower(),
        **{key: getattr(row, key) or "" for key in ("status", "verdict", "logic", "reason", "device")},
    }
    metrics = _numbers({key: getattr(row, key) for key in MEASURES} | {"mfu": row.share_of_peak})
    metrics |= _numbers(vars(row.seconds), "seconds.") | _numbers(vars(row.errors) if row.errors else {}, "errors.")
    params = {key.lstrip("+~"): value for key, _, value in (word.partition("=") for word in row.overrides)}
    failed = row.status not in ("ok", "unsupported")
    attempt = files.digest(row.status, row.seconds, row.losses, params)
    return Run(row.id, row.label, params, tags, metrics, row.losses, failed, attempt)


def _numbers(values: dict[str, object], prefix: str = "") -> dict[str, float]:
    numbers = {key: float(value) for key, value in values.items() if isinstance(value, int | float)}
    return {prefix + key: value for key, value in numbers.items() if math.isfinite(value)}
