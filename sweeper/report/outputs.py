"""Judging a folder, and writing what comes of it."""

from pathlib import Path

from sweeper.export import flags
from sweeper.judge.study import judge
from sweeper.records import files
from sweeper.records.folder import Folder
from sweeper.records.manifest import Manifest, Study
from sweeper.records.report import Report, Winner, WorkloadReport
from sweeper.report import page
from sweeper.report.gather import gather
from sweeper.report.spreadsheet import to_csv


def build(folder: Folder, manifest: Manifest) -> Report:
    settings = manifest.settings
    gathered = [gather(folder, study) for study in manifest.studies]
    workloads = [
        judge(main, settings, [other for other in gathered if other.study.request.control_of == main.study.name])
        for main in gathered
        if not main.study.request.control_of
    ]
    cells = {cell.id: cell for cell in manifest.cells}
    for workload in workloads:
        if workload.winner and settings.flags:
            choice = cells[workload.winner].choice
            workload.flags = flags.for_script(settings.flags, choice.setup, choice.overrides)
    return Report(command=manifest.command, check=settings.check, select=settings.select, workloads=workloads)


def write(folder: Folder, manifest: Manifest, report: Report) -> None:
    files.write(folder.path / "report.json", report)
    files.write_bytes(folder.path / "report.csv", to_csv(report).encode())
    files.write_bytes(folder.path / "report.html", page.of_report(report).encode())
    current: set[Path] = set()
    studies = [study for study in manifest.studies if not study.request.control_of]
    for study, workload in zip(studies, report.workloads, strict=True):
        home = folder.path if len(studies) == 1 else folder.workload(workload.id)
        if workload.winner:
            current.add(home / "winner.yaml")
            files.write(home / "winner.yaml", _winner(study, workload))
    # An earlier winner must not outlive the verdict that made it one.
    for path in {*folder.path.glob("winner.yaml"), *folder.path.glob("workloads/*/winner.yaml")} - current:
        path.unlink()


def _winner(study: Study, workload: WorkloadReport) -> Winner:
    cell = next(cell for cell in study.cells if cell.id == workload.winner)
    row = workload.cell(cell.id)
    return Winner(
        cell=cell.id,
        overrides=row.overrides,
        tokens_per_s=row.tokens_per_s,
        speedup=row.speedup,
        peak_memory_gb=row.peak_memory_gb,
        device=row.device,
        device_kind=study.prepared.machine.kind,
        lengths=study.prepared.lengths,
        setup=cell.choice.setup,
        workload=study.prepared.workload,
    )
