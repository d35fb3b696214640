"""Choose the winner among the assessed cells, and give every other cell the reason why it lost."""

from collections.abc import Callable

from sweeper.records.report import CellReport
from sweeper.statistics import Ratio


def rank(rows: list[CellReport]) -> list[CellReport]:
    return sorted(rows, key=lambda row: (not row.competes, -(row.tokens_per_s or 0)))


def qualify(rows: list[CellReport], baseline: CellReport, limit_gb: float | None) -> list[CellReport]:
    """The cells that are eligible to win, fastest first."""
    equivalent = [row for row in rank(rows) if row.competes and row.verdict == "equivalent"]
    device = baseline.device if baseline.status == "ok" else next((row.device for row in equivalent), None)
    for row in equivalent:
        row.reason = _why_ineligible(row, device, baseline.processes, limit_gb)
    return [row for row in equivalent if not row.reason]


def choose(
    eligible: list[CellReport], baseline: CellReport, min_gain: float, ratio: Callable[[CellReport, CellReport], Ratio]
) -> CellReport | None:
    """Pick the fastest cell, or among ties the one closest to the baseline. The baseline stays unless clearly beaten.

    Cells that would be chosen before the winner, had their logic been checked, are marked provisional.
    """
    stays = any(row is baseline for row in eligible) and baseline.logic == "passed"
    retimed = any(row.retimed for row in eligible)
    for row in eligible:
        if stays and row is not baseline:
            row.reason = _why_baseline_stays(ratio(row, baseline), min_gain)
        if retimed and not (row.retimed or row.reason or row is baseline):
            row.reason = "not among the leaders, which were re-timed"

    while left := rank([row for row in eligible if not row.reason]):
        tied = [row for row in left if ratio(left[0], row).low <= 1 and (row is not baseline or not stays)] or left[:1]
        chosen = min(tied, key=lambda row: len(set(row.overrides) - set(baseline.overrides)))
        if chosen.logic == "passed":
            for row in left:
                if row is not chosen:
                    is_tied = any(row is other for other in tied)
                    row.reason = (
                        "tied with the winner, which is at least as simple" if is_tied else "slower than the winner"
                    )
            return chosen
        chosen.provisional, chosen.reason = True, "provisional: its logic check has not run"
    return None


def _why_ineligible(row: CellReport, device: str | None, processes: int, limit_gb: float | None) -> str | None:
    if row.device != device:
        return f"timed on {row.device}, so it cannot be ranked against cells timed on {device}"
    if row.processes != processes:
        return f"uses {row.processes} devices and the baseline {processes}, so it is not ranked; see baseline.parallel"
    if limit_gb is not None and row.peak_memory_gb is not None and row.peak_memory_gb > limit_gb:
        return f"needs {row.peak_memory_gb:.3g} GB, over the limit of {limit_gb:.3g} GB"
    return None


def _why_baseline_stays(speedup: Ratio, min_gain: float) -> str | None:
    if speedup.value <= 1:
        return "no faster than the baseline"
    if speedup.value < 1 + min_gain:
        return f"gains less than {min_gain:.0%} on the baseline"
    if speedup.low < 1 + min_gain:
        return f"its gain is within the timing noise ({speedup.low:.2f}x to {speedup.high:.2f}x)"
    return None
