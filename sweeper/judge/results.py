"""The results of one workload's cells, and look-ups across them."""

import math
from dataclasses import dataclass

from sweeper.config import Timing
from sweeper.records import Cell, Distances, Result, Study, files
from sweeper.records.script import NOT_REPEATED

PENDING = Result("pending")
AT_STAKE = 0.1  # of a script's run: the most that choosing the wrong one of two close leaders is taken to cost


@dataclass
class StudyResults:
    study: Study
    by_cell: dict[str, Result]
    distances: dict[str, Distances]

    def __post_init__(self) -> None:
        self._by_setup: dict[str, list[Cell]] = {}
        for cell in self.study.cells:
            setup = cell.choice.setup
            if cell.is_judged and setup == setup.twin():
                self._by_setup.setdefault(files.value_digest(setup.twin_as_run()), []).append(cell)

    def result(self, cell: Cell) -> Result:
        return self.by_cell.get(cell.id, PENDING)

    def tokens_per_s(self, cell_id: str) -> float:
        """A timed cell's speed over all the timed steps, before any re-timing.

        Steps differ in their cost per token. So a cell that stopped early gets the speed of one that ran them all,
        times their ratio on the first step. Its parent is the most like it, but a later sweep may not have that.
        """
        speed = self.by_cell[cell_id].speed
        assert speed
        if not speed.stopped_early:
            return speed.tokens_per_s
        parent = next(cell.parent for cell in self.study.cells if cell.id == cell_id)
        others = (self.result(cell).speed for cell in sorted(self.study.cells, key=lambda cell: cell.id != parent))
        whole = next((other for other in others if other and not other.stopped_early), speed)
        return whole.tokens_per_s * speed.first_step_tokens_per_s / whole.first_step_tokens_per_s

    def twins(self, cell: Cell) -> list[Cell]:
        """The cells that can serve as this one's fp32 twin, those already measured first."""
        found = self._by_setup.get(files.value_digest(cell.choice.setup.twin_as_run()), [])
        return sorted(found, key=lambda twin: twin.id not in self.distances)

    def retimings(self, cell_ids: list[str]) -> list[Result]:
        """The results of the finished re-timing jobs that included all of these cells."""
        return [job for job in map(self.result, self.study.cells) if cell_ids and job.rounds.keys() >= set(cell_ids)]

    def retiming_left_s(self, timing: Timing) -> float:
        """Re-timing may take as long as the other cells did, and for a script, no longer than is at stake."""
        spent = {True: 0.0, False: 0.0}
        for cell in self.study.cells:
            spent[bool(cell.contenders)] += self.result(cell).total_s or 0
        allowance_s = min(spent[False], self.at_stake_s())
        return max(0, allowance_s - spent[True]) if timing.rematch_seconds else 0

    def at_stake_s(self) -> float:
        """What the wrong one of two close leaders may cost. Only a script says how long its run is."""
        script = self.study.prepared.script
        speeds = [result.speed.tokens_per_s for result in self.by_cell.values() if result.speed]
        if not (script and script.steps and speeds):
            return math.inf
        return AT_STAKE * script.steps * script.step_tokens * script.ranks / max(speeds)

    def why_not_repeatable(self) -> str | None:
        """Why a command cannot be tuned, if the reference has found that it differs from start to start."""
        reason = self.result(self.study.cells[0]).reason
        return reason if reason in NOT_REPEATED.values() else None

    def out_of_time(self) -> bool:
        """Whether a search has used up `search.minutes`."""
        minutes = self.study.request.search.minutes if self.study.request.search else None
        return minutes is not None and sum(result.total_s or 0 for result in self.by_cell.values()) > 60 * minutes
