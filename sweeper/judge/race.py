"""How fast the cells are against each other, and which of them are too close to call."""

from statistics import geometric_mean

from sweeper import statistics
from sweeper.judge.evidence import Evidence
from sweeper.records.config.settings import DeviceKind
from sweeper.records.report import CellReport
from sweeper.records.results import Speed
from sweeper.statistics import Ratio

# A lead that no unseen noise explains. Work outside a container or virtual machine can halve a CPU's speed.
FAR = {DeviceKind.cpu: 2.0, DeviceKind.cuda: 1.1}
MOST_LEADERS = 4


class Race:
    def __init__(self, evidence: Evidence, baseline: CellReport) -> None:
        self.evidence, self.baseline, self.device = evidence, baseline, evidence.study.prepared.machine.kind
        self.rounds: dict[str, list[float]] = {}

    def ratio(self, row: CellReport, other: CellReport) -> Ratio:
        if row is other:
            return Ratio(1, 1, 1)
        if row.id in self.rounds and other.id in self.rounds:
            return statistics.paired(self.rounds[row.id], self.rounds[other.id], self.device)
        first = statistics.speedup(self._speed(row), self._speed(other), self.device)
        shift = _rate(row) / _rate(other) / first.value  # where a rematch has corrected one of them
        return Ratio(shift * first.value, shift * first.low, shift * first.high)

    def too_close(self, field: list[CellReport]) -> list[CellReport]:
        """Of these cells, which qualify and are ranked by their first timing, those that need a rematch."""
        near = [row for row in field if self._speed(row).crowded or self.ratio(field[0], row).low < FAR[self.device]]
        leaders = [row for row in near if row is not self.baseline][:MOST_LEADERS]
        close = leaders + [row for row in near if row is self.baseline]
        return close if len(close) > 1 else []

    def take_rematch(self, close: list[CellReport]) -> bool:
        """Correct these cells' speeds by a rematch among them, if there has been one."""
        held = (self.evidence.result(cell).rounds for cell in reversed(self.evidence.study.cells))
        rounds = next((rounds for rounds in held if all(row.id in rounds for row in close)), None)
        if not (close and rounds):
            return False
        self.rounds = {row.id: rounds[row.id] for row in close}
        # The rounds give ratios. Their level is set by the baseline if possible, which keeps other rows right.
        calm = [row for row in close if not self._speed(row).crowded] or close
        anchors = [row for row in calm if row is self.baseline] or calm
        paces = {row.id: 1 / geometric_mean(rounds[row.id]) for row in close}
        level = geometric_mean([_rate(row) / paces[row.id] for row in anchors])
        for row in close:
            row.tokens_per_s, row.retimed = level * paces[row.id], True
        return True

    def _speed(self, row: CellReport) -> Speed:
        speed = self.evidence.results[row.id].speed
        assert speed
        return speed


def _rate(row: CellReport) -> float:
    return row.tokens_per_s or 0
