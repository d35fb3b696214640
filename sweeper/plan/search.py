"""+experiment=auto: climbing from the baseline, one move at a time.

The whole climb is replayed from the results on each call, up to the first cell that has not run. So it keeps no
state, an interrupted search resumes, and a leader that later fails its twin is climbed around.
"""

from copy import deepcopy
from dataclasses import replace

from sweeper.config.settings import Settings
from sweeper.errors import Unsupported
from sweeper.judge.results import StudyResults
from sweeper.plan import fitting
from sweeper.plan.cells import make_cell
from sweeper.plan.defaults import resolve
from sweeper.records import files
from sweeper.records.config.setup import Checkpointing, CheckpointMode
from sweeper.records.manifest import Cell, Choice, Move, SearchSpace, group_of
from sweeper.records.report import WorkloadReport
from sweeper.setups.support import require_support

CLOSE = 1.08  # in speed or in memory, a smaller factor than this is no clear difference
CLEAR_LOSS = 1.25  # times the leader's time for the first step
LEAST_KEPT = 0.1  # of a micro-batch; recomputing all of it is a third of a step, so less would gain under 3%


class _NotRun(Exception):
    def __init__(self, cells: list[Cell]) -> None:
        self.cells = cells


def next_cells(evidence: StudyResults, report: WorkloadReport, settings: Settings) -> list[Cell]:
    if not (space := evidence.study.request.search) or evidence.out_of_time():
        return []
    try:
        _Climb(evidence, report, settings, space).run()
    except _NotRun as wanted:
        return wanted.cells
    return []


class _Climb:
    def __init__(self, evidence: StudyResults, report: WorkloadReport, settings: Settings, space: SearchSpace) -> None:
        self.evidence, self.space, self.timing = evidence, space, settings.timing
        self.prepared, self.limit_gb = evidence.study.prepared, report.memory_limit_gb
        self.rows = {row.id: row for row in report.cells}
        self.known = {files.digest(cell.choice.setup): cell for cell in evidence.study.cells if cell.competes}
        self.seen: list[Cell] = []
        # Options given on the command line are where the climb starts. Choices are kept as they were composed,
        # since what a setup leaves open, such as its attention, can change with a move.
        request = evidence.study.request
        self.choice = request.baseline
        self.leader = self._cell(request.baseline)
        self._try(request.candidates)

    def run(self) -> None:
        for budget in reversed(self.space.budgets):  # a baseline that does not fit is first made to
            if self._too_large(self.leader) and self._tokens(budget) < self.leader.choice.setup.budget_tokens:
                self._try([_moved(self.choice, budget)], settle_for_less=True)
        for move in self.space.moves:
            if move == "memory":
                self._spend_memory()
            else:
                self._move(move)

    def _move(self, forms: list[Move]) -> None:
        """A move that gains nothing but frees memory is judged once that memory has been spent."""
        start, before = self.choice, self.leader
        if not (found := self._first_that_works(forms)) or self.leader is not before:
            return
        choice, cell = found
        peak_gb, peak_before_gb = (self.rows[each.id].peak_memory_gb or 0 for each in (cell, before))
        if CLOSE * self._speed(cell) > self._speed(before) and CLOSE * peak_gb < peak_before_gb:
            self.choice, self.leader = choice, cell
            self._spend_memory()
            if self._speed(self.leader) <= self._speed(before):
                self.choice, self.leader = start, before

    def _first_that_works(self, forms: list[Move]) -> tuple[Choice, Cell] | None:
        """Each form asks for less than the one before, so it is of no use where that was only slow or too large."""
        for form in forms:
            for choice, cell in self._try([_moved(self.choice, form)]):
                if self.rows[cell.id].verdict == "equivalent" or self._too_large(cell):
                    return choice, cell
        return None

    def _spend_memory(self) -> None:
        """Checkpoint less: as little as is predicted to fit, and again as each measurement sharpens the prediction."""
        tried: set[int] = set()
        while True:
            kin = [(cell, self.rows[cell.id]) for cell in self.seen]
            sizes = {self._tokens(budget): budget for budget in self.space.budgets}
            size = fitting.largest_fitting(list(sizes), self.leader, kin, self.prepared, self.limit_gb)
            if size is None or size in tried:
                return
            tried.add(size)
            self._keep(sizes[size])

    def _keep(self, budget: Move) -> None:
        """Try keeping the activations of this many tokens."""
        choice, larger = deepcopy(self.choice), self.leader.choice.setup.budget_tokens
        choice.setup.checkpointing = Checkpointing(CheckpointMode.partial)
        choice.options["checkpointing"] = "partial"
        choice.tweaks = [tweak for tweak in choice.tweaks if group_of(tweak) != "checkpointing"]
        if any(self._too_large(cell) for _, cell in self._try([_moved(choice, budget)])):
            return
        # Micro-batches that small leave a GPU waiting for Python; larger ones, partly checkpointed, may do better.
        if LEAST_KEPT * larger <= self._tokens(budget) < min(fitting.BUSY_TOKENS, larger):
            choice.setup.checkpointing.threshold = threshold = budget.choice.setup.budget_tokens
            self._try([replace(choice, tweaks=[*choice.tweaks, f"checkpointing.threshold={threshold}"])])

    def _try(self, choices: list[Choice], settle_for_less: bool = False) -> list[tuple[Choice, Cell]]:
        cells = [(choice, cell) for choice in choices if self._can_run(cell := self._cell(choice))]
        speed = self.evidence.result(self.leader).speed
        give_up_s = CLEAR_LOSS * speed.passes_s[0][0] if speed and self._speed(self.leader) else None
        if missing := [cell for _, cell in cells if cell.id not in self.rows]:
            raise _NotRun([replace(cell, parent=self.leader.id, give_up_s=give_up_s) for cell in missing])
        self.seen += [cell for _, cell in cells]
        bar = self._speed(self.leader)
        for choice, cell in sorted(cells, key=lambda pair: self._speed(pair[1])):
            if self._speed(cell) > bar or settle_for_less:
                self.choice, self.leader = choice, cell
        return cells

    def _cell(self, choice: Choice) -> Cell:
        cell = make_cell(
            "candidate", resolve(replace(choice, name=None, when=None), self.prepared), self.prepared, self.timing
        )
        return self.known.get(files.digest(cell.choice.setup), cell)

    def _can_run(self, cell: Cell) -> bool:
        try:  # what is installed where the cell runs, only the cell can tell
            require_support(cell.choice.setup, self.prepared, is_twin=False, installed=bool)
        except Unsupported:
            return False
        return True

    def _speed(self, cell: Cell) -> float:
        """Zero for a cell that could not win. As first timed, or each rematch could set off another climb."""
        speed, sound = self.evidence.result(cell).speed, self.rows[cell.id].verdict == "equivalent"
        return speed.tokens_per_s if speed and sound and not self._too_large(cell) else 0

    def _too_large(self, cell: Cell) -> bool:
        return fitting.too_large(self.rows[cell.id], self.limit_gb)

    def _tokens(self, budget: Move) -> int:
        return max(1, budget.choice.setup.budget_tokens // self.prepared.workload.shrink)


def _moved(choice: Choice, move: Move) -> Choice:
    setup = replace(choice.setup, **{group: getattr(move.choice.setup, group) for group in move.groups})
    options = choice.options | {group: move.choice.options[group] for group in move.groups}
    tweaks = [tweak for tweak in choice.tweaks if group_of(tweak) not in move.groups] + move.choice.tweaks
    if (patch := choice.setup.kernels.patch) and not setup.kernels.patch:  # a user's patch is no option to trade
        setup.kernels = replace(setup.kernels, patch=patch)
        tweaks.append(f"kernels.patch={patch}")
    return Choice(setup, options, tweaks)
