"""Compare the cells' speeds, decide which to re-time, and compute MFU."""

from statistics import geometric_mean

from sweeper import statistics
from sweeper.config.settings import DeviceKind, Settings
from sweeper.judge.results import StudyResults
from sweeper.records.report import CellReport
from sweeper.records.results import Speed
from sweeper.statistics import Ratio

# A speed ratio too large to be unmeasured noise. Work outside a container or virtual machine can halve a CPU's speed.
CLEAR_LEAD = {DeviceKind.cpu: 2.0, DeviceKind.cuda: 1.1}
MAX_RETIMED_LEADERS = 4
PEAK_TFLOPS = {  # the vendors' rates for dense 16-bit matmuls with fp32 accumulation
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


class SpeedComparison:
    def __init__(self, results: StudyResults, baseline: CellReport) -> None:
        self.results, self.baseline, self.device = results, baseline, results.study.prepared.machine.kind

    def ratio(self, row: CellReport, other: CellReport) -> Ratio:
        if row is other:
            return Ratio(1, 1, 1)
        if row.retimed and other.retimed:
            timed = self._interleaved_ratio(row, other)
        else:
            timed = statistics.speedup(self._speed(row), self._speed(other), self.device)
        shift = _rate(row) / _rate(other) / timed.value  # in case only one of them was re-timed
        return Ratio(shift * timed.value, shift * timed.low, shift * timed.high)

    def too_close(self, eligible: list[CellReport]) -> list[CellReport]:
        """The cells that are too close to the fastest to rank without re-timing. `eligible` is fastest first."""
        lead = CLEAR_LEAD[self.device]
        near = [row for row in eligible if self._speed(row).crowded or self.ratio(eligible[0], row).low < lead]
        leaders = [row for row in near if row is not self.baseline][:MAX_RETIMED_LEADERS]
        close = leaders + [row for row in near if row is self.baseline]
        return close if len(close) > 1 else []

    def apply_retimings(self, close: list[CellReport]) -> None:
        """Correct these cells' speeds from their re-timing jobs, once one job has included them all."""
        if not self.results.retimings([row.id for row in close]):
            return
        pivot = max(close, key=self._retiming_count)
        relative = {row.id: self._interleaved_ratio(row, pivot).value for row in close}
        # Re-timing gives only ratios. Anchor them to the baseline if possible, so that other rows stay comparable.
        uncontended = [row for row in close if not self._speed(row).crowded] or close
        anchors = [row for row in uncontended if row is self.baseline] or uncontended
        level = geometric_mean([_rate(row) / relative[row.id] for row in anchors])
        for row in close:
            row.tokens_per_s, row.retimed = level * relative[row.id], True

    def next_retiming(self, close: list[CellReport], winner: CellReport | None, settings: Settings) -> list[CellReport]:
        """The cells to re-time next: at first all, then the winner and any that lead it by over `min_gain`."""
        if not any(row.retimed for row in close):
            return close
        if not (winner and winner.retimed) or any(row.provisional for row in close):  # twins come first
            return []
        ahead = [row for row in close if _rate(row) > (1 + settings.select.min_gain) * _rate(winner)]
        return [*ahead, winner] if ahead and self._retiming_count(winner) < settings.timing.heats else []

    def _interleaved_ratio(self, row: CellReport, other: CellReport) -> Ratio:
        return statistics.paired(self.results.retimings([row.id, other.id]), row.id, other.id, self.device)

    def _retiming_count(self, row: CellReport) -> int:
        return len(self.results.retimings([row.id]))

    def _speed(self, row: CellReport) -> Speed:
        speed = self.results.by_cell[row.id].speed
        assert speed
        return speed


def _rate(row: CellReport) -> float:
    return row.tokens_per_s or 0


def mfu(flops_per_s: float, device: str | None) -> float | None:
    return flops_per_s / (PEAK_TFLOPS[device] * 1e12) if device in PEAK_TFLOPS else None
