"""The phrases that the terminal and the page share."""

from sweeper.records.report import CellReport, WorkloadReport


def standing(row: CellReport) -> str:
    """One word for a cell."""
    if row.status != "ok":
        return row.status
    if row.provisional:
        return "provisional"
    return row.verdict if row.competes or "twin" in row.roles else "-"


def remark(row: CellReport, workload: WorkloadReport) -> str:
    return "winner" if row.id == workload.winner else row.reason or ""


def title(row: CellReport) -> str:
    return f"{row.label} (baseline)" if "baseline" in row.roles else row.label


def conclusion(workload: WorkloadReport) -> str:
    if not workload.winner:
        return "No winner: no cell is equivalent, checked in fp32 and within the memory limit."
    row = workload.cell(workload.winner)
    figures = f"{row.tokens_per_s:,.0f} tokens/s in {row.peak_memory_gb:.3g} GB"
    if row.id == workload.baseline:
        return f"Winner: the baseline stays ({row.label}), at {figures}."
    if not row.speedup_interval:
        return f"Winner: {row.label}, at {figures}."
    low, high = row.speedup_interval
    return f"Winner: {row.label}, {row.speedup:.2f}x the baseline ({low:.2f} to {high:.2f}), at {figures}."


def setting(workload: WorkloadReport) -> str:
    limit = f", memory limit {workload.memory_limit_gb:.3g} GB" if workload.memory_limit_gb else ""
    return f"{workload.name} on {workload.machine.device or workload.machine.kind}{limit}"


def figure(value: float | None, pattern: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{pattern}}{unit}"
