"""Join a folder's cells with their reference, judge them, and write the reports and the winner."""

import csv
import io
import shlex
from contextlib import suppress
from functools import cache
from importlib import resources
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from sweeper import exports
from sweeper.errors import BadInput
from sweeper.judge.distances import measure
from sweeper.judge.results import StudyResults
from sweeper.judge.study import judge
from sweeper.records import Distances, Folder, Manifest, Result, Sketches, Study, files
from sweeper.records.manifest import Rule
from sweeper.records.report import CellReport, Report, Winner, WorkloadReport
from sweeper.report import charts, wording

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def gather(folder: Folder, study: Study) -> StudyResults:
    """Read a study's results. Distances are cached in distances.json, so judging again reads no sketches."""
    by_cell = {cell.id: result for cell in study.cells if (result := folder.cell(cell.id).read_result())}
    results = StudyResults(study, by_cell, {})
    reference = study.find("reference")
    if not reference or not (truth := results.result(reference).fingerprints):
        return results

    def read_sketches(cell_id: str) -> tuple[Sketches, Sketches] | None:
        try:
            return Sketches.read(folder.cell(cell_id).sketches), Sketches.read(folder.cell(cell_id).later_sketches)
        except BadInput as error:
            by_cell[cell_id] = Result("lost", str(error))
            return None

    read_once = cache(read_sketches)
    for cell_id, result in by_cell.items():
        own = result.fingerprints
        own_folder = folder.cell(cell_id)
        if cell_id == reference.id or not own or (own.weights, own.examples) != (truth.weights, truth.examples):
            continue
        between = [own.gradients, truth.gradients]
        cached = files.read_if_intact(own_folder.distances, Distances)
        if not cached or cached.between != between:
            true_steps = read_once(reference.id)
            if not (true_steps and (own_steps := read_sketches(cell_id))):
                continue
            cached = measure(own_steps[0], true_steps[0], between)
            cached.later = measure(own_steps[1], true_steps[1], [])
            for step in (cached, cached.later):
                step.noise = [by_cell[reference.id].noise.get(name, 0) for name in step.names]
            with suppress(OSError):  # a read-only folder can still be judged
                files.write(own_folder.distances, cached)
        results.distances[cell_id] = cached
    return results


def planned(manifest: Manifest) -> Report:
    """The report before any cell has run."""
    return judge_all(manifest, [StudyResults(study, {}, {}) for study in manifest.studies])


def judge_all(manifest: Manifest, gathered: list[StudyResults]) -> Report:
    settings = manifest.settings
    workloads = [
        judge(main, settings, [other for other in gathered if other.study.request.control_of == main.study.name])
        for main in gathered
        if not main.study.request.control_of
    ]
    cells = {cell.id: cell for cell in manifest.cells}
    for workload in workloads:
        if workload.winner and settings.flags:
            choice = cells[workload.winner].choice
            workload.flags = exports.as_flags(settings.flags, choice.setup, choice.overrides)
    return Report(command=manifest.command, check=settings.check, select=settings.select, workloads=workloads)


def write(folder: Folder, manifest: Manifest, report: Report, new_rule: bool = False) -> None:
    """Write the reports and the winners. Stale winners are deleted first, so that a failed write leaves none."""
    studies = [study for study in manifest.studies if not study.request.control_of]
    winners = {
        (folder.workload(each.id) if studies[1:] else folder.path) / folder.winner.name: _winner(
            folder, study, each, report
        )
        for study, each in zip(studies, report.workloads, strict=True)
        if each.winner
    }
    for path in folder.winners():
        if path not in winners or files.read_if_intact(path, Winner) != winners[path]:
            path.unlink()
    if new_rule:
        files.write(folder.rule, Rule.of(manifest.settings))
    files.write(folder.report_json, report)
    files.write_bytes(folder.report_csv, _to_csv(report).encode())
    files.write_bytes(folder.report_html, render_page("report.html", report=report).encode())
    for path, winner in winners.items():
        files.write(path, winner)


def _winner(folder: Folder, study: Study, workload: WorkloadReport, report: Report) -> Winner:
    cell = next(cell for cell in study.cells if cell.id == workload.winner)
    row = workload.cell(cell.id)
    result = folder.cell(cell.id).read_result()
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
        sources=result.sources if result and (cell.choice.setup.user_code or study.prepared.script) else {},
        script=study.prepared.script,
        left_out=row.left_out,
        check=report.check,
        memory_limit_gb=report.select.memory_gb,
        versions=workload.machine.versions,
        unfinished=bool(workload.unfinished),
    )


def render_page(template: str, **values: object) -> str:
    """Render a template as one self-contained HTML file, which needs no network."""
    loader = PackageLoader("sweeper.report")
    jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    jinja.filters["command"] = shlex.join
    plotly = resources.files("plotly").joinpath("package_data/plotly.min.js").read_text(encoding="utf-8")
    return jinja.get_template(template).render(plotly=plotly, charts=charts, wording=wording, **values)


def _to_csv(report: Report) -> str:
    rows = [_csv_row(cell, workload) for workload in report.workloads for cell in workload.cells]
    out = io.StringIO()
    writer = csv.DictWriter(out, list({key: None for row in rows for key in row}))
    writer.writeheader()
    writer.writerows({key: _escape_formula(value) for key, value in row.items()} for row in rows)
    return out.getvalue()


def _csv_row(cell: CellReport, workload: WorkloadReport) -> dict[str, Any]:
    verdicts = "status", "verdict", "logic"
    measured = "tokens_per_s", "speedup", "share_of_peak", "peak_memory_gb", "device"
    return {
        "workload": workload.name,
        "id": cell.id,
        "label": cell.label,
        "roles": " ".join(cell.roles),
        "winner": cell.id == workload.winner,
        **cell.options,
        **{key: getattr(cell, key) for key in (*verdicts, *measured, "reason")},
        "grad_error": cell.errors and cell.errors.grad,
        "overrides": " ".join(cell.overrides),
    }


def _escape_formula(value: Any) -> Any:
    """Prefix a quote to text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(FORMULA_STARTS) else value
