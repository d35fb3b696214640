"""How a setup's speed grows with the number of devices."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from sweeper.judge.results import StudyResults
from sweeper.options.parallel import Parallel
from sweeper.records import CellReport, files


def efficiencies(
    results: StudyResults, rows: Iterable[CellReport], limit_gb: float | None
) -> dict[str, tuple[float, str]]:
    """Each cell's speed per device as a share of the smallest layout's, and that layout's cell.

    The smallest layout is the fastest on the fewest devices, among the equivalent cells that fit and that differ from
    this one only in `parallel`. A setup that ran on one number of devices alone has no scaling.
    """
    setups = {cell.id: replace(cell.choice.setup, parallel=Parallel()) for cell in results.study.cells}
    families: dict[str, list[CellReport]] = defaultdict(list)
    for row in rows:
        fits = not limit_gb or (row.peak_memory_gb or 0) <= limit_gb
        if row.competes and row.verdict == "equivalent" and row.tokens_per_s and fits:
            families[files.digest(setups[row.id], row.device)].append(row)
    found: dict[str, tuple[float, str]] = {}
    for family in families.values():
        smallest = min(family, key=lambda row: (row.processes, -_per_device(row)))
        if any(row.processes > smallest.processes for row in family):
            found |= {row.id: (_per_device(row) / _per_device(smallest), smallest.id) for row in family}
    return found


def _per_device(row: CellReport) -> float:
    return (row.tokens_per_s or 0) / row.processes
