"""Estimate how long a running sweep still needs, from the time that its finished cells took."""

from collections.abc import Collection
from statistics import fmean

from sweeper.judge.results import StudyResults
from sweeper.records import Folder, Manifest, Result, Study
from sweeper.report.wording import duration

WORTH_SAYING_S = 60


def time_left(folder: Folder, manifest: Manifest, waiting: Collection[str], at_once: int) -> str | None:
    """The time left in words, or None if little is left or no cell has finished.

    Time in a cluster's queue is not counted.
    `waiting` are the cells that are queued or running, of which `at_once` run at a time.
    """
    spent = [_seconds_taken(folder, study) for study in manifest.studies]
    # An unsupported cell ends before it loads anything, and says nothing of the others.
    typical = [seconds for study in spent for seconds, measured in study if measured]
    if not typical:
        return None
    cell_s = fmean(typical)
    searching_s = [
        _search_seconds(study, cell_s, sum(seconds for seconds, _ in taken)) if _searching(study, waiting) else 0
        for study, taken in zip(manifest.studies, spent, strict=True)
    ]
    at_once = max(at_once, 1)
    # A search runs one cell at a time, but several workloads' searches run side by side.
    left_s = cell_s * -(-len(waiting) // at_once) + max(*searching_s, sum(searching_s) / at_once)
    retiming_s = sum(_retiming_seconds(folder, study, manifest, cell_s, waiting) for study in manifest.studies)
    left_s += retiming_s
    how = "up to" if any(searching_s) or retiming_s else "about"  # neither may be needed in full
    return f"{how} {duration(left_s / 3600)} left" if left_s >= WORTH_SAYING_S else None


def _seconds_taken(folder: Folder, study: Study) -> list[tuple[float, bool]]:
    """For each finished cell, its time and whether it was measured to the end."""
    results = (folder.cell(cell.id).read_result() for cell in study.cells)
    return [(result.total_s, result.status == "ok") for result in results if result and result.total_s]


def _retiming_seconds(
    folder: Folder, study: Study, manifest: Manifest, cell_s: float, waiting: Collection[str]
) -> float:
    """The most that re-timing may yet take. Its first job runs whatever the allowance, and then the winner's twin."""
    timing = manifest.settings.timing
    if not timing.rematch_seconds or (sum(cell.competes for cell in study.cells) < 2 and not study.request.search):
        return 0
    known = {cell.id: folder.cell(cell.id).read_result() for cell in study.cells}
    expected = {cell_id: Result("ok", total_s=cell_s) for cell_id in known if cell_id in waiting}
    results = StudyResults(study, expected | {key: each for key, each in known.items() if each}, {})
    first_s = 0 if study.find("rematch") else timing.rematch_seconds + 2 * cell_s
    return max(first_s, results.retiming_left_s(timing)) + cell_s


def _searching(study: Study, waiting: Collection[str]) -> bool:
    """Whether it has yet to reach its last checks. An earlier sweep in the folder may have left such a cell last."""
    ends_in_check = not {"twin", "rematch", "sizing", "preview"}.isdisjoint(study.cells[-1].roles)
    return not ends_in_check or any(cell.competes and cell.id in waiting for cell in study.cells)


def _search_seconds(study: Study, cell_s: float, spent_s: float) -> float:
    """The time for the cells that a search has yet to plan, at one per move, within its allowance."""
    space = study.request.search
    if not space:
        return 0
    left_s = cell_s * max(0, len(space.moves) - sum(bool(cell.parent) for cell in study.cells))
    return min(left_s, max(0, 60 * space.minutes - spent_s)) if space.minutes else left_s
