"""Whether deterministic cells repeat themselves, and what that costs."""

from sweeper.judge.evidence import Evidence
from sweeper.judge.race import Race
from sweeper.records.manifest import REPEAT
from sweeper.records.report import CellReport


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
