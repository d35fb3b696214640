"""What a winner is worth: which changes bought its speed, and when it makes up for a slow start."""

from sweeper.judge.evidence import Evidence
from sweeper.records.report import CellReport, Stride
from sweeper.records.results import Result

NOTICEABLE_S = 5


def way(evidence: Evidence, rows: dict[str, CellReport], winner: CellReport) -> list[Stride]:
    """Of a winner that a search found."""
    parents = {cell.id: cell.parent for cell in evidence.study.cells}
    strides, row = [], winner
    while (parent := rows.get(parents.pop(row.id, None) or "")) and row.tokens_per_s and parent.tokens_per_s:
        change = " ".join(word for word in row.overrides if word not in parent.overrides)
        strides.append(Stride(change, row.tokens_per_s, row.tokens_per_s / parent.tokens_per_s))
        row = parent
    start = "baseline" if "baseline" in row.roles else row.label
    return [Stride(start, row.tokens_per_s or 0, row.speedup or 1), *reversed(strides)] if strides else []


def pays_off_after_tokens(winner: Result, baseline: Result) -> float | None:
    if not (winner.speed and baseline.speed):
        return None
    head_start_s = _slow_start_s(winner) - _slow_start_s(baseline)
    saved_s = 1 / baseline.speed.tokens_per_s - 1 / winner.speed.tokens_per_s
    return head_start_s / saved_s if head_start_s > NOTICEABLE_S and saved_s > 0 else None


def _slow_start_s(result: Result) -> float:
    """Loading, compiling and tuning: start-up and the first pass, less what those steps take once warm."""
    assert result.speed
    speed = result.speed
    warm_tokens = sum(speed.step_tokens) + speed.step_tokens[0]  # the checked step is about as large as any
    return (result.startup_s or 0) + sum(speed.first_pass_s) - warm_tokens / speed.tokens_per_s
