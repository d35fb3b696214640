"""Show a sweep's progress: live on a terminal, and otherwise as one plain line per event."""

from contextlib import suppress
from pathlib import Path
from typing import Self

from rich import progress

from sweeper.judge.verdicts import labels_across
from sweeper.launch.time_left import time_left
from sweeper.records import CellFolder, Folder, Manifest, Result
from sweeper.report.terminal import STATUS_STYLES, console, plain, say


class Progress:
    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self.console = console(stderr=True)
        self.live = progress.Progress(
            progress.SpinnerColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=self.console,
            transient=True,
            refresh_per_second=4,  # on a CPU, drawing competes with the cell being timed
            disable=not self.console.is_terminal,
        )
        self.overall = self.live.add_task("")
        self.labels: dict[str, str] = {}
        self.waiting: dict[str, progress.TaskID | None] = {}
        self.done = 0
        self.at_once = 1  # the most cells seen running together
        self.left = ""
        self._changes: list[int | None] = []

    def __enter__(self) -> Self:
        if self.console.is_terminal:
            self.live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.console.is_terminal:
            self.live.stop()

    def expect(self, cell_ids: list[str]) -> None:
        self.labels |= labels_across(self.manifest.studies)
        self.waiting |= dict.fromkeys(cell_ids)
        self._estimate()

    def update(self, in_flight: set[str]) -> None:
        in_flight = self._with_later_cells(in_flight)
        adopted = in_flight - self.waiting.keys()
        if adopted:
            self.expect(sorted(adopted))
        total = self.done + len(self.waiting)
        for cell_id, task in list(self.waiting.items()):
            cell_folder = self.folder.cell(cell_id)
            label = self.labels.get(cell_id, cell_id)
            if cell_id not in in_flight:
                self.done += 1
                del self.waiting[cell_id]
                if task is not None:
                    self.live.remove_task(task)
                self._estimate()
                result = cell_folder.read_result()
                if result:
                    details = outcome(result, self.manifest.studies[0].prepared.model.unit)
                    line = f"[{self.done}/{total}] {label}: {result.status}, {details}".removesuffix(", ")
                    say(self.console, line + self.left, STATUS_STYLES.get(result.status))
            elif doing := phase(cell_folder):
                if task is None:
                    self.waiting[cell_id] = task = self.live.add_task("")
                    if not self.console.is_terminal:
                        say(self.console, f"      {label}: {doing}")
                self.live.update(task, description=plain(f"{label}: {doing}"))
        self.at_once = max(self.at_once, sum(task is not None for task in self.waiting.values()))
        self.live.update(self.overall, description=f"{self.done} of {total} cells done{self.left}")

    def _with_later_cells(self, jobs: set[str]) -> set[str]:
        """The cells that are in flight. A search's job, named after its first or its survey, may be at a later one."""
        searches = [study for study in self.manifest.studies if study.is_search]
        changes = [_changed_at(self.folder.planned_cells(study)) for study in searches]
        if changes != self._changes:
            self._changes = changes
            self.folder.catch_up(self.manifest)
        places = {cell.id: self.folder.cell(cell.id) for study in searches for cell in study.cells}
        ended = {cell_id for cell_id, place in places.items() if place.result.exists()}
        started = {cell_id for cell_id, place in places.items() if jobs and place.phase.exists()}
        return (jobs | started) & {cell.id for cell in self.manifest.cells} - ended

    def _estimate(self) -> None:
        left = time_left(self.folder, self.manifest, self.waiting, self.at_once)
        self.left = f"; {left}" if left else ""


def _changed_at(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns
    return None


def phase(cell_folder: CellFolder) -> str:
    with suppress(FileNotFoundError):
        return cell_folder.phase.read_text()
    return ""


def outcome(result: Result, unit: str) -> str:
    speed = f"{result.speed.tokens_per_s:,.0f} {unit}/s" if result.speed else None
    if result.speed and result.speed.stopped_early:
        speed = f"stopped early, at {speed} on its first step"
    took = f"took {result.total_s:.0f} s" if result.total_s else None
    return ", ".join(filter(None, [speed, result.reason, took]))
