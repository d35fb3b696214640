"""Reading a trainer's first batches, to size its run and to choose the steps that cells check and time."""

import time
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import accumulate, count
from typing import Any, Self

import numpy as np

from sweeper.data.steps import CHOICE_STEPS, LATER_SHARE, most_typical
from sweeper.errors import Unsupported
from sweeper.loops.script.batches import Batch, fetch
from sweeper.records import Item, Steps
from sweeper.runtime import ranks

# Every cell reads the first steps again, and images are slow to read. So they end once they hold so many numbers.
CHOICE_NUMBERS = 10**8
FEWEST_STEPS = 4
SCAN_S = 5  # after those, more are read for this long, for the run's mean size
# Batches in the first checked step and in the later one. Most scripts wait for the host, so each costs as much.
MOST_CHECKED = 8
MOST_CHECKED_LATER = 3
ENOUGH_CHECKED, ENOUGH_TOKENS = 4, 4096  # so many batches do, once they hold so many tokens


@dataclass
class Scan:
    accumulation: int
    batches: list[Batch] = field(default_factory=list)  # without their inputs
    items: list[Item] = field(default_factory=list)  # the first of them, among which cells' are chosen
    waits_s: list[float] = field(default_factory=list)  # for each batch
    first_step: list[Batch] = field(default_factory=list)  # with their inputs

    @classmethod
    def of(cls, trainer: Any, loader: Any) -> Self:
        scan = cls(trainer.args.gradient_accumulation_steps)
        most = trainer.state.max_steps * scan.accumulation
        deadline = time.monotonic() + SCAN_S
        numbers = 0
        with closing(fetch(loader, trainer.args.seed)) as batches:
            for index in count():
                if not index % scan.accumulation:
                    among_first = numbers < CHOICE_NUMBERS or index < FEWEST_STEPS * scan.accumulation
                    among_first &= index < CHOICE_STEPS * scan.accumulation
                asked = time.monotonic()
                out_of_time = not among_first and any(ranks.gather(asked > deadline))
                if index == most or out_of_time or not (batch := next(batches, None)):
                    break
                scan.waits_s.append(time.monotonic() - asked)
                numbers += batch.numbers
                scan.batches.append(replace(batch, inputs=None))
                scan.items += [batch.as_item(index)] if among_first else []
                scan.first_step += [batch] if index < scan.accumulation else []
        if not scan.batches:
            raise Unsupported("its data loader gives no batch")
        return scan

    @property
    def loader_s(self) -> float:
        """The wait for a step's batches, once the loader has started."""
        return self.accumulation * float(np.mean(self.waits_s[1:] or self.waits_s))

    def new_shapes(self, run_batches: float) -> float:
        """The share of a run's batches with a new shape. Those not read are new as often as a shape was seen once."""
        _, counts = np.unique([str(batch.shapes) for batch in self.batches], return_counts=True)
        unread = max(0, run_batches - len(self.batches)) * int((counts == 1).sum()) / len(self.batches)
        widths = max((width for batch in self.batches for _, width in batch.shapes), default=1)
        return min(1, max(len(counts), min(widths, len(counts) + unread)) / max(1, run_batches))

    def steps(self, check_tokens: int, timed_steps: int) -> Steps:
        """The checked step starts with the largest batch, and the later one is made of the smallest."""
        by_size = sorted(self.items, key=lambda item: self.batches[item.index].padded)
        others = [item for item in self.items if item is not by_size[-1]]
        check = self._until([by_size[-1], *others][:MOST_CHECKED], check_tokens)
        check = check[: max(ENOUGH_CHECKED, len(self._until(check, ENOUGH_TOKENS)) + 1)]
        later = self._until(by_size[:MOST_CHECKED_LATER], check_tokens // LATER_SHARE)
        return Steps(check, later, self._typical(timed_steps), [])

    def _until(self, items: list[Item], tokens: int) -> list[Item]:
        """The first items, up to so many tokens. There are at least two, so that accumulation is checked too."""
        totals = accumulate(self.batches[item.index].padded for item in items)
        return items[: max(2, sum(total <= tokens for total in totals))]

    def _typical(self, wanted: int) -> list[list[Item]]:
        """The steps that are most like the mean step, in tokens, in padding and in attention's work."""
        steps = [
            self.items[start : start + self.accumulation] for start in range(0, len(self.items), self.accumulation)
        ]
        work = [np.sum([_work(self.batches[item.index]) for item in step], axis=0) for step in steps]
        return [steps[index] for index in most_typical(work, wanted)]


def _work(batch: Batch) -> list[float]:
    """A batch's tokens and attention scores, each without padding and with it."""
    padded_scores = sum(rows * width**2 for rows, width in batch.shapes) or len(batch)
    return [len(batch), batch.padded, sum(length**2 for length in batch.lengths) or 1, padded_scores]
