"""How fast the cells are against each other, and which of them are too close to call."""

from statistics import geometric_mean

from sweeper import statistics
from sweeper.judge.evidence import Evidence
from sweeper.records.config.settings import DeviceKind, Settings
from sweeper.records.report import CellReport
from sweeper.records.results import Speed
from sweeper.statistics import Heats, Ratio

# A lead that no unseen noise explains. Work outside a container or virtual machine can halve a CPU's speed.
FAR = {DeviceKind.cpu: 2.0, DeviceKind.cuda: 1.1}
MOST_LEADERS = 4


class Race:
    def __init__(self, evidence: Evidence, baseline: CellReport) -> None:
        self.evidence, self.baseline, self.device = evidence, baseline, evidence.study.prepared.machine.kind
        self.heats: dict[str, Heats] = {}

    def ratio(self, row: CellReport, other: CellReport) -> Ratio:
        if row is other:
            return Ratio(1, 1, 1)
        if row.id in self.heats and other.id in self.heats:
            return statistics.paired(self.heats[row.id], self.heats[other.id], self.device)
        first = statistics.speedup(self._speed(row), self._speed(other), self.device)
        shift = _rate(row) / _rate(other) / first.value  # where a rematch has corrected one of them
        return Ratio(shift * first.value, shift * first.low, shift * first.high)

    def too_close(self, field: list[CellReport]) -> list[CellReport]:
        """Of these cells, which qualify and are ranked by their first timing, those that need a rematch."""
        near = [row for row in field if self._speed(row).crowded or self.ratio(field[0], row).low < FAR[self.device]]
        leaders = [row for row in near if row is not self.baseline][:MOST_LEADERS]
        close = leaders + [row for row in near if row is self.baseline]
        return close if len(close) > 1 else []

    def take_rematch(self, close: list[CellReport]) -> None:
        """Correct these cells' speeds by the heats among them, if there have been any."""
        if not (heats := self.evidence.heats([row.id for row in close])):
            return
        self.heats = {row.id: [heat[row.id] for heat in heats] for row in close}
        # The rounds give ratios. Their level is set by the baseline if possible, which keeps other rows right.
        calm = [row for row in close if not self._speed(row).crowded] or close
        anchors = [row for row in calm if row is self.baseline] or calm
        paces = {row.id: 1 / geometric_mean(map(geometric_mean, self.heats[row.id])) for row in close}
        level = geometric_mean([_rate(row) / paces[row.id] for row in anchors])
        for row in close:
            row.tokens_per_s, row.retimed = level * paces[row.id], True

    def needs_heat(self, close: list[CellReport], winner: CellReport | None, settings: Settings) -> bool:
        """The first heat is always due. Another is due while a worthwhile lead is passed over as noise."""
        if not self.heats:
            return bool(close)
        if not winner or any(row.provisional for row in close):  # twins come first
            return False
        passed_over = max(map(_rate, close)) > (1 + settings.select.min_gain) * _rate(winner)
        return passed_over and len(self.heats[close[0].id]) < settings.timing.heats

    def _speed(self, row: CellReport) -> Speed:
        speed = self.evidence.results[row.id].speed
        assert speed
        return speed


def _rate(row: CellReport) -> float:
    return row.tokens_per_s or 0
