"""Naming the option at fault, where the sweep's other cells show it."""

from collections import Counter

from sweeper.records.manifest import group_of
from sweeper.records.report import CellReport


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
