"""Compare the cells' speeds, decide which to re-time, and compute MFU."""

from statistics import geometric_mean

from sweeper import statistics
from sweeper.config.settings import DeviceKind, Settings
from sweeper.judge.evidence import Evidence
from sweeper.records.report import CellReport
from sweeper.records.results import Speed
from sweeper.statistics import Ratio

# A lead that no unseen noise explains. Work outside a container or virtual machine can halve a CPU's speed.
FAR = {DeviceKind.cpu: 2.0, DeviceKind.cuda: 1.1}
MOST_LEADERS = 4
PEAK_TFLOPS = {
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H200": 989,
    "NVIDIA H200 NVL": 835,
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100-PCIE-40GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA L40S": 362,
    "NVIDIA L4": 121,
}


class Race:
    def __init__(self, evidence: Evidence, baseline: CellReport) -> None:
        self.evidence, self.baseline, self.device = evidence, baseline, evidence.study.prepared.machine.kind

    def ratio(self, row: CellReport, other: CellReport) -> Ratio:
        if row is other:
            return Ratio(1, 1, 1)
        if row.retimed and other.retimed:
            timed = self._in_turns(row, other)
        else:
            timed = statistics.speedup(self._speed(row), self._speed(other), self.device)
        shift = _rate(row) / _rate(other) / timed.value  # where a heat has corrected only one of them
        return Ratio(shift * timed.value, shift * timed.low, shift * timed.high)

    def too_close(self, field: list[CellReport]) -> list[CellReport]:
        """Of these cells, which qualify and are ranked by their first timing, those that need a rematch."""
        near = [row for row in field if self._speed(row).crowded or self.ratio(field[0], row).low < FAR[self.device]]
        leaders = [row for row in near if row is not self.baseline][:MOST_LEADERS]
        close = leaders + [row for row in near if row is self.baseline]
        return close if len(close) > 1 else []

    def take_rematch(self, close: list[CellReport]) -> None:
        """Correct these cells' speeds by their heats, once there has been one with them all."""
        if not self.evidence.heats([row.id for row in close]):
            return
        pivot = max(close, key=self._heats_run)
        paces = {row.id: self._in_turns(row, pivot).value for row in close}
        # Heats give ratios. Their level is set by the baseline if possible, which keeps other rows right.
        calm = [row for row in close if not self._speed(row).crowded] or close
        anchors = [row for row in calm if row is self.baseline] or calm
        level = geometric_mean([_rate(row) / paces[row.id] for row in anchors])
        for row in close:
            row.tokens_per_s, row.retimed = level * paces[row.id], True

    def next_heat(self, close: list[CellReport], winner: CellReport | None, settings: Settings) -> list[CellReport]:
        """All of them at first. Later the winner, and any whose worthwhile lead over it is passed over as noise."""
        if not any(row.retimed for row in close):
            return close
        if not (winner and winner.retimed) or any(row.provisional for row in close):  # twins come first
            return []
        ahead = [row for row in close if _rate(row) > (1 + settings.select.min_gain) * _rate(winner)]
        return [*ahead, winner] if ahead and self._heats_run(winner) < settings.timing.heats else []

    def _in_turns(self, row: CellReport, other: CellReport) -> Ratio:
        return statistics.paired(self.evidence.heats([row.id, other.id]), row.id, other.id, self.device)

    def _heats_run(self, row: CellReport) -> int:
        return len(self.evidence.heats([row.id]))

    def _speed(self, row: CellReport) -> Speed:
        speed = self.evidence.results[row.id].speed
        assert speed
        return speed


def _rate(row: CellReport) -> float:
    return row.tokens_per_s or 0


def share_of_peak(flops_per_s: float, device: str | None) -> float | None:
    return flops_per_s / (PEAK_TFLOPS[device] * 1e12) if device in PEAK_TFLOPS else None
