"""Choosing the winner among assessed cells, and giving every other cell its reason."""

from sweeper.records.report import CellReport


def rank(rows: list[CellReport]) -> list[CellReport]:
    return sorted(rows, key=lambda row: (not row.competes, -(row.tokens_per_s or 0)))


def choose(rows: list[CellReport], baseline: CellReport, limit_gb: float | None, min_gain: float) -> CellReport | None:
    """The fastest cell that qualifies. A baseline that qualifies stays unless it is clearly beaten.

    Cells that would be chosen before the winner, had their logic been checked, are marked provisional.
    """
    sound = [row for row in rank(rows) if row.competes and row.verdict == "equivalent"]
    device = baseline.device if baseline.status == "ok" else next((row.device for row in sound), None)
    for row in sound:
        row.reason = _bar(row, device, limit_gb)
    contenders = [row for row in sound if not row.reason]

    if baseline in contenders and baseline.logic == "passed":
        for row in contenders:
            if row is not baseline:
                row.reason = _short_of_baseline(row, min_gain)
        contenders = [row for row in contenders if not row.reason]

    winner = None
    for row in contenders:
        if winner:
            row.reason = "slower than the winner"
        elif row.logic == "passed":
            winner = row
        else:
            row.provisional, row.reason = True, "provisional: its logic check has not run"
    return winner


def _bar(row: CellReport, device: str | None, limit_gb: float | None) -> str | None:
    if row.device != device:
        return f"timed on {row.device}, so it cannot be ranked against cells timed on {device}"
    if limit_gb is not None and row.peak_memory_gb is not None and row.peak_memory_gb > limit_gb:
        return f"needs {row.peak_memory_gb:.3g} GB, over the limit of {limit_gb:.3g} GB"
    return None


def _short_of_baseline(row: CellReport, min_gain: float) -> str | None:
    assert row.speedup is not None
    assert row.speedup_interval
    if row.speedup <= 1:
        return "no faster than the baseline"
    if row.speedup < 1 + min_gain:
        return f"gains less than {min_gain:.0%} on the baseline"
    if row.speedup_interval[0] < 1 + min_gain:
        low, high = row.speedup_interval
        return f"its gain is within the timing noise ({low:.2f}x to {high:.2f}x)"
    return None
