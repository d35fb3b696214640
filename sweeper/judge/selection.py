"""Compare the cells' speeds, decide which to re-time, and choose the winner."""

from collections.abc import Callable, Sequence
from itertools import cycle, islice
from statistics import geometric_mean

from sweeper import statistics
from sweeper.config import DeviceKind, Settings
from sweeper.judge.results import StudyResults
from sweeper.options.base import Bound
from sweeper.records import CellReport, Speed
from sweeper.statistics import Ratio

# A speed ratio too large to be unmeasured noise. Work outside a container or virtual machine can halve a CPU's speed.
CLEAR_LEAD = {DeviceKind.cpu: 2.0, DeviceKind.cuda: 1.1}
MAX_RETIMED_LEADERS = 4
FEWEST_TO_GIVE_UP = 3  # re-timing jobs; fewer would too often give up on a true gain of 10%
STEADY_WAITING = 0.1  # of a step: a GPU that waits for the host for less has kernels queued nearly all the time
PEAK_TFLOPS = {  # the vendors' rates for dense 16-bit matmuls with fp32 accumulation
    **dict.fromkeys(("NVIDIA H100 80GB HBM3", "NVIDIA H200"), 989),
    **dict.fromkeys(("NVIDIA H100 NVL", "NVIDIA H200 NVL"), 835),
    "NVIDIA H100 PCIe": 756,
    **{f"NVIDIA A100{form}": 312 for form in ("-SXM4-40GB", "-SXM4-80GB", "-PCIE-40GB", " 80GB PCIe")},
    "NVIDIA L40S": 362,
    "NVIDIA L4": 121,
}


class SpeedComparison:
    def __init__(self, results: StudyResults, baseline: CellReport) -> None:
        self.results = results
        self.baseline = baseline
        self.device = results.study.prepared.machine.kind

    def ratio(self, row: CellReport, other: CellReport) -> Ratio:
        if row is other:
            return Ratio(1, 1, 1)
        if row.retimed and other.retimed:
            timed = self._interleaved_ratio(row, other)
        else:
            timed = statistics.speedup(self._speed(row), self._speed(other), self.device)
        shift = _rate(row) / _rate(other) / timed.value  # in case only one of them was re-timed
        return Ratio(shift * timed.value, shift * timed.low, shift * timed.high)

    def too_close(self, eligible: list[CellReport], min_gain: float) -> list[CellReport]:
        """The cells that are too close to the fastest to rank without re-timing. `eligible` is fastest first."""
        if any(row.generating_s for row in eligible):  # a re-timing job takes only the training half of a step
            return []
        lead = CLEAR_LEAD[self.device]
        near = [row for row in eligible if self._speed(row).crowded or self.ratio(eligible[0], row).low < lead]
        leaders = [row for row in near if row is not self.baseline][:MAX_RETIMED_LEADERS]
        close = leaders + [row for row in near if row is self.baseline]
        # A tie goes to the simpler cell, which must not cost a gain that merely was timed too roughly.
        leads = [self.ratio(close[0], row) for row in close[1:]]
        unconfirmed = any(each.value > 1 + min_gain and each.low <= 1 for each in leads)
        return close if leads and (unconfirmed or not all(map(self._is_steady, close))) else []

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
            row.tokens_per_s = level * relative[row.id]
            row.retimed = True

    def next_retiming(self, close: list[CellReport], winner: CellReport | None, settings: Settings) -> list[CellReport]:
        """The cells to re-time next: at first all, then the winner and any that lead it by over `min_gain`."""
        script = self.results.study.prepared.script
        if script and script.owns_loop:  # its steps cannot be repeated
            return []
        if not any(row.retimed for row in close):
            return close if self._first_retiming_pays(close) else []
        if not (winner and winner.retimed) or any(row.provisional for row in close):  # twins come first
            return []
        ahead = [row for row in close if _rate(row) > (1 + settings.select.min_gain) * _rate(winner)]
        ahead = [row for row in ahead if self._may_yet_win(row, winner, settings)]
        jobs = self.results.retimings([winner.id])
        has_time = (jobs[-1].total_s or 0) <= self.results.retiming_left_s(settings.timing)
        return [*ahead, winner] if ahead and len(jobs) < settings.timing.heats and has_time else []

    def _first_retiming_pays(self, close: list[CellReport]) -> bool:
        """In the search for a script, whether more is at stake than it costs to start the command for each cell."""
        starting_s = sum(self.results.by_cell[row.id].startup_s or 0 for row in close)
        search = self.results.study.request.search
        return not search or bool(search.minutes) or starting_s < self.results.at_stake_s()

    def _may_yet_win(self, row: CellReport, winner: CellReport, settings: Settings) -> bool:
        """Whether its lead would be confirmed if all the jobs that are allowed went like those so far."""
        jobs = self.results.retimings([row.id, winner.id])
        if len(jobs) < FEWEST_TO_GIVE_UP:
            return True
        projected = statistics.paired(list(islice(cycle(jobs), settings.timing.heats)), row.id, winner.id, self.device)
        return projected.low > (1 + settings.select.min_gain if winner is self.baseline else 1)

    def _is_steady(self, row: CellReport) -> bool:
        """Whether its profile shows that the GPU set its pace. What drifts from cell to cell is the host's speed."""
        speed = self._speed(row)
        disturbed = self.results.by_cell[row.id].warnings
        return speed.shares.get(Bound.launches, 1) < STEADY_WAITING and not (speed.crowded or disturbed)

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


def rank(rows: list[CellReport]) -> list[CellReport]:
    return sorted(rows, key=lambda row: (not row.competes, -(row.tokens_per_s or 0)))


def qualify(rows: list[CellReport], baseline: CellReport, limit_gb: float | None) -> list[CellReport]:
    """The cells that are eligible to win, fastest first."""
    equivalent = [row for row in rank(rows) if row.competes and row.verdict == "equivalent"]
    device = baseline.device if baseline.status == "ok" else next((row.device for row in equivalent), None)
    for row in equivalent:
        row.reason = _why_ineligible(row, device, baseline.processes, limit_gb)
    return [row for row in equivalent if not row.reason]


def choose(
    eligible: list[CellReport],
    baseline: CellReport,
    min_gain: float,
    ratio: Callable[[CellReport, CellReport], Ratio],
    defaults: Sequence[str] = (),
) -> CellReport | None:
    """Pick the fastest cell, or among ties the one closest to the baseline. The baseline stays unless clearly beaten.

    Cells that would be chosen before the winner, had their logic been checked, are marked provisional.
    `defaults` are overrides that count as no change, although the baseline lacks them.
    """
    unchanged = {*baseline.overrides, *defaults}
    stays = any(row is baseline for row in eligible) and baseline.logic == "passed"
    retimed = any(row.retimed for row in eligible)
    for row in eligible:
        if stays and row is not baseline:
            row.reason = _why_baseline_stays(ratio(row, baseline), min_gain)
        if retimed and not (row.retimed or row.reason or row is baseline):
            row.reason = "not among the leaders, which were re-timed"

    while left := rank([row for row in eligible if not row.reason]):
        tied = [row for row in left if ratio(left[0], row).low <= 1 and (row is not baseline or not stays)] or left[:1]
        chosen = min(tied, key=lambda row: len(set(row.overrides) - unchanged))
        if chosen.logic == "passed":
            for row in left:
                if row is not chosen:
                    is_tied = any(row is other for other in tied)
                    row.reason = "tied with the winner, and no simpler" if is_tied else "slower than the winner"
            return chosen
        chosen.provisional = True
        chosen.reason = "provisional: its logic check has not run"
    return None


def as_in_run(eligible: list[CellReport], leader: str) -> CellReport | None:
    """The setup that a run went on with, or the fastest that a later limit leaves."""
    chosen = next((row for row in eligible if row.id == leader), next(iter(eligible), None))
    for row in eligible:
        if chosen and row is not chosen:
            row.reason = "slower than the winner" if _rate(row) < _rate(chosen) else "as fast, and no leaner"
    return chosen


def _why_ineligible(row: CellReport, device: str | None, processes: int, limit_gb: float | None) -> str | None:
    if row.device != device:
        return f"timed on {row.device}, so it cannot be ranked against cells timed on {device}"
    if row.processes != processes:
        return f"uses {row.processes} devices and the baseline {processes}, so it is not ranked; see baseline.parallel"
    if limit_gb is not None and row.peak_memory_gb is not None and row.peak_memory_gb > limit_gb:
        return f"needs {row.peak_memory_gb:.3g} GB, over the limit of {limit_gb:.3g} GB"
    return None


def _why_baseline_stays(speedup: Ratio, min_gain: float) -> str | None:
    if speedup.value <= 1:
        return "no faster than the baseline"
    if speedup.value < 1 + min_gain:
        return f"gains less than {min_gain:.0%} on the baseline"
    if speedup.low < 1 + min_gain:
        interval = f"{speedup.low:.2f}x to {speedup.high:.2f}x"
        return f"its gain is within the timing noise ({interval}); `sweeper resume DIR timing.passes=8` times it longer"
    return None
