"""The results of one workload's cells, and look-ups across them."""

from dataclasses import dataclass

from sweeper.records import Cell, Distances, Result, Study, files

PENDING = Result("pending")


@dataclass
class StudyResults:
    study: Study
    by_cell: dict[str, Result]
    distances: dict[str, Distances]

    def __post_init__(self) -> None:
        self._by_setup: dict[str, list[Cell]] = {}
        for cell in self.study.cells:
            if cell.is_judged:
                self._by_setup.setdefault(files.digest(cell.choice.setup), []).append(cell)

    def result(self, cell: Cell) -> Result:
        return self.by_cell.get(cell.id, PENDING)

    def twins(self, cell: Cell) -> list[Cell]:
        """The cells that can serve as this one's fp32 twin, those already measured first."""
        found = self._by_setup.get(files.digest(cell.choice.setup.twin()), [])
        return sorted(found, key=lambda twin: twin.id not in self.distances)

    def retimings(self, cell_ids: list[str]) -> list[Result]:
        """The results of the finished re-timing jobs that included all of these cells."""
        return [job for job in map(self.result, self.study.cells) if cell_ids and job.rounds.keys() >= set(cell_ids)]

    def out_of_time(self) -> bool:
        """Whether a search has used up `search.minutes`."""
        minutes = self.study.request.search.minutes if self.study.request.search else None
        return minutes is not None and sum(result.total_s or 0 for result in self.by_cell.values()) > 60 * minutes
