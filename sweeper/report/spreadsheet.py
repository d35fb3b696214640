"""report.csv: one row a cell."""

import csv
import io
from typing import Any

from sweeper.records.report import CellReport, Report, WorkloadReport

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def to_csv(report: Report) -> str:
    rows = [_row(cell, workload) for workload in report.workloads for cell in workload.cells]
    out = io.StringIO()
    writer = csv.DictWriter(out, list({key: None for row in rows for key in row}))
    writer.writeheader()
    writer.writerows({key: _as_text(value) for key, value in row.items()} for row in rows)
    return out.getvalue()


def _row(cell: CellReport, workload: WorkloadReport) -> dict[str, Any]:
    copied = (
        "status",
        "verdict",
        "logic",
        "tokens_per_s",
        "speedup",
        "share_of_peak",
        "peak_memory_gb",
        "device",
        "reason",
    )
    return {
        "workload": workload.name,
        "id": cell.id,
        "label": cell.label,
        "roles": " ".join(cell.roles),
        "winner": cell.id == workload.winner,
        **cell.options,
        **{key: getattr(cell, key) for key in copied},
        "grad_error": cell.errors and cell.errors.grad,
        "overrides": " ".join(cell.overrides),
    }


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(FORMULA_STARTS) else value
