"""+experiment=auto: a greedy search from the baseline, one move at a time.

The whole search is replayed from the results on each call, up to the first cell that has not run. So it keeps no
state, an interrupted search resumes, and a leader that later fails its twin is passed over.
"""

import math
from dataclasses import replace
from typing import Any

from sweeper.config import DeviceKind, Settings
from sweeper.errors import Unsupported
from sweeper.judge.results import StudyResults
from sweeper.options.base import Bound
from sweeper.options.checkpointing import Checkpointing, CheckpointMode
from sweeper.options.compile import COMPILE_S
from sweeper.options.prefix import Prefix
from sweeper.plan import bounds, fitting, layouts
from sweeper.plan.cells import make_cell
from sweeper.records import Cell, Choice, Move, SearchSpace, Speed, WorkloadReport

CLOSE = 1.08  # in speed or in memory, a smaller factor than this is no clear difference
CLEAR_LOSS = 1.25  # times the leader's time for the first step
CLEAR_GAIN = 1.5  # of packing and fusion together
RECOMPUTE_COST = 1.5  # at most: checkpointing adds a third pass to a frozen layer's forward and backward
LEAST_KEPT = 0.1  # of a micro-batch; recomputing all of it is a third of a step, so less would gain under 3%


class _NotRun(Exception):
    def __init__(self, cells: list[Cell]) -> None:
        self.cells = cells


def next_cells(results: StudyResults, report: WorkloadReport, settings: Settings) -> list[Cell]:
    space = results.study.request.search
    if not space:
        return []
    try:
        _Search(results, report, settings, space).run()
    except _NotRun as wanted:
        return wanted.cells
    return []


def give_up_s(leader: Speed) -> float:
    """The time for the first step beyond which a cell has clearly lost to this one, and times no other step."""
    return CLEAR_LOSS * leader.passes_s[0][0]


def _shares_prefixes(move: Any) -> bool:
    return move != "memory" and move[0].groups == ["prefix"] and move[0].choice.setup.prefix.active


def _partly_checkpointed(choice: Choice, tokens: int | None = None) -> Choice:
    """The choice with `checkpointing=partial`, which keeps this many tokens' activations; by default, the budget's."""
    return choice.with_option("checkpointing", Checkpointing(CheckpointMode.partial, tokens))


class _Search:
    def __init__(self, results: StudyResults, report: WorkloadReport, settings: Settings, space: SearchSpace) -> None:
        self.results = results
        self.space = space
        self.timing = settings.timing
        self.prepared = results.study.prepared
        self.limit_gb = report.memory_limit_gb
        self.rows = {row.id: row for row in report.cells}
        self.budgets = {self._tokens(budget): budget for budget in space.budgets}
        competing = [cell for cell in results.study.cells if cell.competes]
        self.known = {fitting.execution(cell.choice.setup, self.prepared): cell for cell in reversed(competing)}
        self.seen: list[Cell] = []
        # Options given on the command line are where the search starts. Choices are kept as they were composed,
        # since what a setup leaves open, such as its attention, can change with a move.
        request = results.study.request
        self.choice, self.savers = request.baseline, space.savers  # those that the leader has not had
        self.leader = results.study.find("baseline") or self._cell(request.baseline)
        if self.prepared.script:
            self._leave_script(request.candidates)
        else:
            self._try(request.candidates)

    def run(self) -> None:
        self._shard_until_it_fits(offload=False)
        given_up = self._lower_budget_until_it_fits()
        self._shard_until_it_fits(offload=True)
        self._pack_and_fuse()
        moves = list(self.space.moves)
        while moves:
            shares = self._shares(self.leader)
            move = moves.pop(bounds.next_move(moves, shares))
            if not self._is_worth_trying(move, shares):
                continue
            if move == "memory":
                self._make_room(given_up)
                self._spend_memory()
            elif bounds.can_gain(move, shares):
                self._move(move)
        for layout in layouts.moves(self.choice, self.prepared, self.limit_gb):
            self._move(layout)

    def _leave_script(self, candidates: list[Choice]) -> None:
        """No move can be made on a command as it is written. Start from the first move, or else from our plainest."""
        first = next(iter(self.space.moves), None)
        is_open = len(candidates) == 1 and replace(candidates[0].setup, prefix=Prefix()) == self.choice.setup
        if is_open:
            self.choice = candidates[0]
        if is_open and (self._start_as_predicted() or self._pack_and_fuse()):
            return
        if is_open and isinstance(first, list) and (found := self._first_that_works(first)):
            self.choice, self.leader = found
        else:
            self._try(candidates, even_if_slower=True)

    def _start_as_predicted(self) -> bool:
        """Try the setup that `run --` would start from, unless the moves are others. Returns whether it leads."""
        likely = self.prepared.likely
        before = self.leader
        if likely and self._first_two_moves():
            choice = self.choice.moved(likely)
            moves: list[Any] = list(filter(_shares_prefixes, self.space.moves))
            shared = (choice.moved(move[0]) for move in moves if self._is_worth_trying(move, {}))
            self._try([next((each for each in shared if self._can_run(self._cell(each))), choice)])
        return self.leader is not before

    def _is_worth_trying(self, move: Any, shares: dict[Bound, float]) -> bool:
        """For a script, a move that relieves a bound must be likely to gain more over the run than its cells cost.

        With `search.minutes`, the user has said what the search may cost.
        """
        prepared = self.prepared
        if _shares_prefixes(move):
            return self.choice.setup.prefix.is_worth_sharing(prepared.prefix_gain, prepared.has_dropout)
        if move != "memory" and move[0].groups == ["generation"]:
            return bool(prepared.script and prepared.script.generates)
        script = prepared.script
        speed = self._speed(self.leader)
        gain = bounds.likely_gain(move, shares)
        if not (script and script.steps and speed) or gain is None or self.space.minutes:
            return True
        cost_s = 2 * (self.results.result(self.leader).total_s or 0) + COMPILE_S * move[0].choice.setup.compiled
        return gain * script.steps * script.step_tokens * script.ranks / speed > cost_s

    def _first_two_moves(self) -> list[Move]:
        """Packing and fusion, if the moves begin so."""
        first_two = [forms[0] for forms in self.space.moves[:2] if isinstance(forms, list)]
        return first_two if [move.groups for move in first_two] == [["batching"], ["fusion"]] else []

    def _pack_and_fuse(self) -> bool:
        """If these are the first two moves, make both at once: packing alone would be the search's slowest cell.

        Returns whether they gained clearly. If not, one may hurt, so they come singly; the second reuses this cell.
        Where the next move is likely to end all checkpointing, the three are tried together before that.
        """
        first_two = self._first_two_moves()
        if not first_two or self._too_large(self.leader):
            return False
        both = self.choice.moved(first_two[0]).moved(first_two[1])
        budget = self._budget_without_checkpointing()
        if budget and self._try_combined(_partly_checkpointed(both).moved(budget), expected_gain=RECOMPUTE_COST):
            return True
        return self._try_combined(both)

    def _try_combined(self, choice: Choice, expected_gain: float = 1) -> bool:
        """Try a setup that makes several moves at once. Returns whether it gained clearly, and so became the leader.

        `expected_gain` is that of its moves other than packing and fusion, which must not hide a loss from those two.
        Packing and fusion both cut launches, so any gain is clear in a step that mostly waits for the host.
        """
        start = self.choice
        before = self.leader
        self._try([choice])
        clear_gain = 1 if bounds.mostly_waits_for_host(self._shares(self.leader)) else CLEAR_GAIN
        if self._speed(self.leader) <= clear_gain * expected_gain * self._speed(before):
            self.choice = start
            self.leader = before
        return self.leader is not before

    def _budget_without_checkpointing(self) -> Move | None:
        """The budget at which the next move would end all checkpointing, if that is predicted to fit.

        None on a CPU, where larger micro-batches can be slower, and for a script, whose peak says little about ours.
        """
        on_gpu = self.prepared.machine.kind is DeviceKind.cuda
        if self.space.moves[2:3] != ["memory"] or self.prepared.script or not on_gpu:
            return None
        known = list(self.budgets), self.leader, self.results, self.limit_gb
        size = fitting.whole_step_tokens(*known) or fitting.busy_tokens_when_fused(*known)
        return self.budgets[size] if size else None

    def _lower_budget_until_it_fits(self) -> list[Move]:
        """Returns the budgets that did not fit, ascending. The longest example goes alone, so below it none helps."""
        given_up: list[Move] = []
        keeps_its_batches = self.prepared.script and self.prepared.script.keeps_its_batches
        for budget in [] if keeps_its_batches else reversed(self.space.budgets):
            now = self.leader.choice.setup.budget_tokens
            if self._too_large(self.leader) and now > max(self._tokens(budget), self.prepared.lengths.longest):
                given_up[:0] = [each for each in self.space.budgets if self._tokens(each) == now]
                self._try([self.choice.moved(budget)], even_if_slower=True)
        return given_up

    def _make_room(self, given_up: list[Move]) -> None:
        """Make the leader fit, and then see whether a budget that keeps the GPU busier is worth making room for."""
        self._add_savers(self.choice, self.leader)
        for budget in given_up:
            before = self.leader
            if self._speed(before) and before.choice.setup.budget_tokens < self._tokens(budget) <= fitting.BUSY_TOKENS:
                for choice, cell in self._try([self.choice.moved(budget)]):
                    self._add_savers(choice, cell)
                if self.leader is before:
                    break
        given_up.clear()

    def _add_savers(self, choice: Choice, cell: Cell) -> None:
        """Add one move after another to this setup, while it is too large."""
        savers = self.savers
        while savers and self._too_large(cell):
            forms, *savers = savers
            choice, cell = self._first_that_works(forms, choice) or (choice, cell)
            if cell is self.leader:
                self.savers = savers

    def _shard_until_it_fits(self, offload: bool) -> None:
        for layout in layouts.leaner(self.choice, self.prepared, self.limit_gb, offload):
            if self._too_large(self.leader):
                self._try([self.choice.with_option("parallel", layout)], even_if_slower=True)

    def _move(self, forms: list[Move]) -> None:
        """Try a move. One that gains nothing but frees memory is judged once that memory has been spent."""
        start = self.choice
        before = self.leader
        found = self._first_that_works(forms)
        if not found or self.leader is not before or self._too_large(before):
            return
        choice, cell = found
        peak_gb, peak_before_gb = (self.rows[each.id].peak_memory_gb or 0 for each in (cell, before))
        if CLOSE * self._speed(cell) > self._speed(before) and CLOSE * peak_gb < peak_before_gb:
            self.choice = choice
            self.leader = cell
            self._spend_memory()
            if self._speed(self.leader) <= self._speed(before):
                self.choice = start
                self.leader = before

    def _first_that_works(self, forms: list[Move], start: Choice | None = None) -> tuple[Choice, Cell] | None:
        """Try a move's alternatives in order. Each asks for less, so none helps after one that was slow or large."""
        for form in forms:
            for choice, cell in self._try([(start or self.choice).moved(form)]):
                if self.rows[cell.id].verdict == "equivalent" or self._too_large(cell):
                    return choice, cell
        return None

    def _spend_memory(self) -> None:
        """Checkpoint less: as little as is predicted to fit, and again as each measurement sharpens the prediction."""
        tried: dict[int, list[tuple[Choice, Cell]]] = {}
        while True:
            seen = [(cell, self.rows[cell.id]) for cell in self.seen]
            size = fitting.largest_fitting(list(self.budgets), self.leader, seen, self.results, self.limit_gb)
            if size is None or size in tried:
                break
            tried[size] = self._keep(self.budgets[size])
        for move in bounds.against_launches(self.space.moves):
            self._cut_launches(move, [pair for size in sorted(tried, reverse=True) for pair in tried[size]])

    def _keep(self, budget: Move) -> list[tuple[Choice, Cell]]:
        """Try keeping the activations of this many tokens. Returns the cell that has them as its budget, if it runs."""
        start = self.choice
        larger = self.leader.choice.setup.budget_tokens
        kept = self._try([_partly_checkpointed(start).moved(budget)])
        fits = not any(self._too_large(cell) for _, cell in kept)
        # Micro-batches that small leave a GPU waiting for Python; larger ones, partly checkpointed, may do better.
        if fits and LEAST_KEPT * larger <= self._tokens(budget) < min(fitting.BUSY_TOKENS, larger):
            self._try([_partly_checkpointed(start, budget.choice.setup.budget_tokens)])
        return kept

    def _cut_launches(self, forms: list[Move], largest_first: list[tuple[Choice, Cell]]) -> None:
        """Try this move on the largest of these cells that fits with it, even if that cell is not the leader.

        Small micro-batches may have lost only by waiting for the host, which the leader's profile cannot show.
        """
        for choice, cell in (pair for pair in largest_first if self._speed(pair[1])):
            may_wait = bounds.may_wait_for_host(self.results.result(cell).speed, cell.choice.setup)
            found = may_wait and self._first_that_works(forms, choice)
            if not (found and self._too_large(found[1])):
                return

    def _try(self, choices: list[Choice], even_if_slower: bool = False) -> list[tuple[Choice, Cell]]:
        cells = [(choice, cell) for choice in choices if self._can_run(cell := self._cell(choice))]
        speed = self.results.result(self.leader).speed
        limit_s = give_up_s(speed) if speed and self._speed(self.leader) else None
        missing = [cell for _, cell in cells if cell.id not in self.rows]
        if missing:
            raise _NotRun([replace(cell, parent=self.leader.id, give_up_s=limit_s) for cell in missing])
        self.seen += [cell for _, cell in cells]
        to_beat = self._speed(self.leader)
        for choice, cell in sorted(cells, key=lambda pair: self._speed(pair[1])):
            if self._speed(cell) > to_beat or even_if_slower or self._is_nearer_to_fitting(cell):
                self.choice = choice
                self.leader = cell
        return cells

    def _is_nearer_to_fitting(self, cell: Cell) -> bool:
        """While nothing fits, moves add up. Among cells that ran out of memory, the later is taken to need less."""
        row = self.rows[cell.id]
        leading = self.rows[self.leader.id]
        if not self._too_large(self.leader) or row.status == "oom":
            return leading.status == "oom" == row.status
        return row.verdict == "equivalent" and (row.peak_memory_gb or 0) <= (leading.peak_memory_gb or math.inf)

    def _cell(self, choice: Choice) -> Cell:
        choice = replace(choice, name=None, when=None).resolved(self.prepared)
        known = self.known.get(fitting.execution(choice.setup, self.prepared))
        return known or make_cell("candidate", choice, self.prepared, self.timing)

    def _can_run(self, cell: Cell) -> bool:
        try:
            cell.choice.setup.require_support(self.prepared.context(cell.choice.setup))
        except Unsupported:
            return False
        return True

    def _speed(self, cell: Cell) -> float:
        """A cell's speed, or zero if it could not win.

        As first timed, or each re-timing could set off another search.
        """
        speed = self.results.result(cell).speed
        equivalent = self.rows[cell.id].verdict == "equivalent"
        return self.results.tokens_per_s(cell.id) if speed and equivalent and not self._too_large(cell) else 0

    def _shares(self, cell: Cell) -> dict[Bound, float]:
        return bounds.within_reach(self.results.result(cell).speed, cell.choice.setup)

    def _too_large(self, cell: Cell) -> bool:
        return self.rows[cell.id].exceeds(self.limit_gb)

    def _tokens(self, budget: Move) -> int:
        return max(1, budget.choice.setup.budget_tokens // self.prepared.workload.shrink)
