"""What comparing cells shows besides the winner: faulty options, where the speed came from, and determinism."""

from collections import Counter

from sweeper.judge.evidence import Evidence
from sweeper.judge.speed import Race
from sweeper.records.manifest import REPEAT, group_of
from sweeper.records.report import CellReport, Stride
from sweeper.records.results import Result

NOTICEABLE_S = 5


def blame(rows: list[CellReport]) -> None:
    """An option is at fault if no sound cell has it, and some failing cell has no other such group of options."""
    judged = [row for row in rows if row.competes and row.verdict != "unchecked"]
    cleared = {word for row in judged if row.verdict == "equivalent" for word in row.overrides}
    failing = [row for row in judged if row.diagnosis]
    suspects = {row.id: [word for word in row.overrides if word not in cleared] for row in failing}
    proven = {word for words in suspects.values() if len(set(map(group_of, words))) == 1 for word in words}
    # So is one that several failing cells share, if they share nothing else.
    counts = Counter(word for words in suspects.values() for word in words)
    shared = [word for word, count in counts.items() if count == len(failing) > 1]
    proven.update(shared if len(set(map(group_of, shared))) == 1 else ())

    for row in failing if cleared else ():
        assert row.diagnosis
        row.diagnosis.options = [word for word in suspects[row.id] if word in proven]
        if row.diagnosis.options:
            row.reason = f"{row.reason}; every cell with {row.diagnosis.options[-1]} fails"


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


def compare_repeats(evidence: Evidence, rows: dict[str, CellReport], race: Race) -> None:
    """Bit-exact means both checked gradients, the updated weights, and the loss of every timed step."""
    by_words = {frozenset(row.overrides): row for row in rows.values() if row.competes}
    for row in by_words.values():
        first, second = evidence.results.get(row.id), evidence.results.get(row.id + REPEAT)
        if not (first and second and first.speed and second.speed):
            continue
        row.bit_exact = (first.fingerprints, first.speed.losses) == (second.fingerprints, second.speed.losses)
        without = by_words.get(frozenset(word for word in row.overrides if not word.startswith("deterministic=")))
        if without and without is not row and without.tokens_per_s and row.tokens_per_s:
            ratio = race.ratio(row, without)
            row.determinism_cost, row.determinism_cost_interval = 1 - ratio.value, (1 - ratio.high, 1 - ratio.low)
