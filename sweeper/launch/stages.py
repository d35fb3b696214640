"""Decide which of a folder's cells to keep, retry or run next, and write their configs."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from sweeper.config import Settings
from sweeper.plan.cells import carry_over
from sweeper.plan.stages import can_share_worker, next_stage, why_unfinished
from sweeper.records import INTERRUPTED, UNFINISHED, Cell, Folder, Job, Manifest, Report, Result, Status, Study, files
from sweeper.report.outputs import gather, judge_all


def keep_earlier_cells(folder: Folder, earlier: Manifest, manifest: Manifest) -> None:
    """Carry over the finished cells of the folder's previous sweep, for the workloads that this one still has."""

    def reusable(cell: Cell) -> bool:
        same_timing = not cell.timing or cell.timing.extent == manifest.settings.timing.extent
        return same_timing and _is_finished(folder, cell)

    cells = {study.prepared.id: study.cells for study in earlier.studies}
    for study in manifest.studies:
        carry_over([replace(cell, after=None) for cell in cells.get(study.prepared.id, []) if reusable(cell)], study)


def reopen(folder: Folder, manifest: Manifest, statuses: Collection[Status], in_flight: Collection[str]) -> None:
    """Set aside what must run again: cells with these statuses, half-run or damaged ones, and those of changed code."""
    for cell in manifest.cells:
        cell_folder = folder.cell(cell.id)
        if cell.id in in_flight or not cell_folder.path.exists():
            continue
        result = cell_folder.read_result()
        if not result or result.status in statuses or is_stale(result) or not cell_folder.is_intact(result):
            folder.set_aside(cell.id)
    for study in manifest.studies:  # a re-timing job is valid only while its cells keep their results
        finished = {cell.id for cell in study.cells if folder.cell(cell.id).result.exists()}
        study.cells = [cell for cell in study.cells if finished.issuperset(cell.contenders)]


def is_stale(result: Result) -> bool:
    return any(files.file_digest(Path(path)) != digest for path, digest in result.sources.items())


def stage(folder: Folder, manifest: Manifest) -> list[str]:
    """Write the configs of the cells to run next, and return their ids. An empty list means the sweep is done."""
    manifest.settings = settings = folder.with_last_rule(manifest.settings)
    folder.catch_up(manifest)
    jobs = _retries(folder, manifest)
    for study in [] if jobs else manifest.studies:
        cells = next_to_run(folder, study, settings)
        shared = [cell for cell in cells if can_share_worker(cell, study) and not _runs_beside_reference(cell, study)]
        jobs += [job_of(cell, study, manifest, goes_on=False) for cell in cells if cell not in shared]
        jobs += [job_of(cell, study, manifest, goes_on=True) for cell in shared[:1]]  # which takes the others
    folder.write_manifest(manifest)
    for job in jobs:
        if folder.cell(job.cell.id).path.exists():
            folder.set_aside(job.cell.id)
        files.write(folder.cell(job.cell.id).config, job)
    return [job.cell.id for job in jobs]


def _runs_beside_reference(cell: Cell, study: Study) -> bool:
    """A built-in workload's yardstick starts at once from a fork server, and may need only half of a GPU."""
    prepared = study.prepared
    return "yardstick" in cell.roles and not prepared.script and bool(prepared.machine.gpus)


def job_of(cell: Cell, study: Study, manifest: Manifest, goes_on: bool) -> Job:
    check = manifest.settings.check
    guard = manifest.settings.files
    return Job(cell, study.prepared, manifest.cwd, study.cells[0].id, check=check, files=guard, goes_on=goes_on)


def judged(folder: Folder, manifest: Manifest) -> Report:
    """The folder's report, which says of each workload whether anything is left to run."""
    gathered = [gather(folder, study) for study in manifest.studies]
    report = judge_all(manifest, gathered)
    mains = (results for results in gathered if not results.study.request.control_of)
    for workload, results in zip(report.workloads, mains, strict=True):
        workload.unfinished = why_unfinished(results, workload, manifest.settings)
    return report


def next_to_run(folder: Folder, study: Study, settings: Settings) -> list[Cell]:
    """Add the next stage's cells to the study, and return them. Skips any that an earlier sweep here finished."""
    while True:
        cells = next_stage(gather(folder, study), settings)
        known = {cell.id for cell in study.cells}
        for cell in study.add(cells):
            if folder.cell(cell.id).path.exists() and not _is_finished(folder, cell):
                folder.set_aside(cell.id)
        finished = {cell.id for cell in cells if folder.cell(cell.id).result.exists()}
        if not finished:
            return cells
        assert not finished & known, "a stage would repeat for ever"


def _is_finished(folder: Folder, cell: Cell) -> bool:
    cell_folder = folder.cell(cell.id)
    result = cell_folder.read_result()
    return bool(result and result.status not in UNFINISHED and not is_stale(result) and cell_folder.is_intact(result))


def _retries(folder: Folder, manifest: Manifest) -> list[Job]:
    jobs = []
    for cell in manifest.cells:
        cell_folder = folder.cell(cell.id)
        result = cell_folder.read_result()
        if result and (result.status in INTERRUPTED or would_mislead(folder, cell, result)):
            job = cell_folder.read_job()
            if job.attempt <= manifest.settings.launcher.retries:
                job.attempt += 1
                job.goes_on = False
                jobs.append(job)
    return jobs


def would_mislead(folder: Folder, cell: Cell, result: Result) -> bool:
    """Whether CPU contention slowed a search's cell but not its parent, which would wrongly reject the move."""
    if not (cell.parent and result.speed and result.speed.crowded):
        return False
    parent = folder.cell(cell.parent).read_result()
    return bool(parent and parent.speed and not parent.speed.crowded)
