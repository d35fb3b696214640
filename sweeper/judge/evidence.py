"""All that is known of one workload's cells."""

from dataclasses import dataclass, replace

from sweeper.records import files
from sweeper.records.config.setup import Dtype, Precision, Setup
from sweeper.records.manifest import Cell, Study
from sweeper.records.results import Distances, Result

PENDING = Result("pending")


def twin_of(setup: Setup) -> Setup:
    """fla's kernels have no exact fp32 form, so a twin takes transformers' own in their place."""
    return replace(setup, precision=Precision(Dtype.fp32), kernels=replace(setup.kernels, fla=False))


@dataclass
class Evidence:
    study: Study
    results: dict[str, Result]
    distances: dict[str, Distances]

    def __post_init__(self) -> None:
        self._by_setup: dict[str, list[Cell]] = {}
        for cell in self.study.cells:
            if cell.is_judged:
                self._by_setup.setdefault(files.digest(cell.choice.setup), []).append(cell)

    def result(self, cell: Cell) -> Result:
        return self.results.get(cell.id, PENDING)

    def twins(self, cell: Cell) -> list[Cell]:
        """The cells that can settle this one's logic check, measured ones first."""
        found = self._by_setup.get(files.digest(twin_of(cell.choice.setup)), [])
        return sorted(found, key=lambda twin: twin.id not in self.distances)

    def heats(self, cell_ids: list[str]) -> list[Result]:
        """Each finished heat that all these cells took part in."""
        return [heat for heat in map(self.result, self.study.cells) if cell_ids and heat.rounds.keys() >= set(cell_ids)]

    def out_of_time(self) -> bool:
        """Whether a search has used up its allowance."""
        minutes = self.study.request.search.minutes if self.study.request.search else None
        return minutes is not None and sum(result.total_s or 0 for result in self.results.values()) > 60 * minutes
