"""What comparing cells shows besides the winner: faulty options, where the speed came from, and determinism."""

from collections import Counter

from sweeper.judge.results import StudyResults
from sweeper.judge.speed import SpeedComparison
from sweeper.records.manifest import REPEAT, group_of
from sweeper.records.report import CellReport, SearchStep
from sweeper.records.results import Result

NOTICEABLE_S = 5


def blame_options(rows: list[CellReport]) -> None:
    """Name the faulty option: no equivalent cell has it, and it is some failing cell's only suspect group."""
    judged = [row for row in rows if row.competes and row.verdict != "unchecked"]
    cleared = {option for row in judged if row.verdict == "equivalent" for option in row.overrides}
    failing = [row for row in judged if row.diagnosis]
    suspects = {row.id: [option for option in row.overrides if option not in cleared] for row in failing}
    proven = {option for options in suspects.values() if len(set(map(group_of, options))) == 1 for option in options}
    # An option is also at fault if it is the only suspect that all of several failing cells share.
    counts = Counter(option for options in suspects.values() for option in options)
    shared = [option for option, count in counts.items() if count == len(failing) > 1]
    proven.update(shared if len(set(map(group_of, shared))) == 1 else ())

    for row in failing if cleared else ():
        assert row.diagnosis
        row.diagnosis.options = [option for option in suspects[row.id] if option in proven]
        if row.diagnosis.options:
            row.reason = f"{row.reason}; every cell with {row.diagnosis.options[-1]} fails"


def search_path(results: StudyResults, rows: dict[str, CellReport], winner: CellReport) -> list[SearchStep]:
    """The changes that led a search from the baseline to the winner. Empty if no search found it."""
    parents = {cell.id: cell.parent for cell in results.study.cells}
    steps, row = [], winner
    while (parent := rows.get(parents.pop(row.id, None) or "")) and row.tokens_per_s and parent.tokens_per_s:
        change = " ".join(option for option in row.overrides if option not in parent.overrides)
        steps.append(SearchStep(change, row.tokens_per_s, row.tokens_per_s / parent.tokens_per_s))
        row = parent
    start = "baseline" if "baseline" in row.roles else row.label
    return [SearchStep(start, row.tokens_per_s or 0, row.speedup or 1), *reversed(steps)] if steps else []


def pays_off_after_tokens(winner: Result, baseline: Result) -> float | None:
    """The number of tokens after which the winner's speed makes up for its slower start-up."""
    if not (winner.speed and baseline.speed):
        return None
    extra_startup_s = _slow_start_s(winner) - _slow_start_s(baseline)
    saved_s = 1 / baseline.speed.tokens_per_s - 1 / winner.speed.tokens_per_s
    return extra_startup_s / saved_s if extra_startup_s > NOTICEABLE_S and saved_s > 0 else None


def _slow_start_s(result: Result) -> float:
    """Seconds spent loading, compiling and tuning: start-up plus the first pass, less those steps' warm time."""
    assert result.speed
    speed = result.speed
    warm_tokens = sum(speed.step_tokens) + speed.step_tokens[0]  # the checked step is about as large as any
    return (result.startup_s or 0) + sum(speed.first_pass_s) - warm_tokens / speed.tokens_per_s


def compare_repeats(results: StudyResults, rows: dict[str, CellReport], speeds: SpeedComparison) -> None:
    """Record whether a deterministic cell's two runs match (gradients, weights, losses), and the speed it costs."""
    by_overrides = {frozenset(row.overrides): row for row in rows.values() if row.competes}
    for row in by_overrides.values():
        first, second = results.by_cell.get(row.id), results.by_cell.get(row.id + REPEAT)
        if not (first and second and first.speed and second.speed):
            continue
        row.bit_exact = (first.fingerprints, first.speed.losses) == (second.fingerprints, second.speed.losses)
        other_options = frozenset(option for option in row.overrides if not option.startswith("deterministic="))
        without = by_overrides.get(other_options)
        if without and without is not row and without.tokens_per_s and row.tokens_per_s:
            ratio = speeds.ratio(row, without)
            row.determinism_cost, row.determinism_cost_interval = 1 - ratio.value, (1 - ratio.high, 1 - ratio.low)
