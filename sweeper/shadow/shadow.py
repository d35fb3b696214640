"""A setup on one of the user's models: what has been checked, what is left out, and what runs now."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import nn

from sweeper import collector
from sweeper.config import Check
from sweeper.options.budget import Budget, expand_segments
from sweeper.options.checkpointing import Checkpointing, CheckpointMode
from sweeper.options.graphs import Graphs
from sweeper.options.precision import Dtype, Precision
from sweeper.options.setup import Setup
from sweeper.runtime import ranks
from sweeper.shadow import install, precision, sharding, starting
from sweeper.shadow.check import OUT_OF_MEMORY, Findings, attempt, check, each_failing, release_memory
from sweeper.shadow.copying import uncompiled
from sweeper.shadow.live import Live, Plan
from sweeper.shadow.observing import Bench, Trial
from sweeper.shadow.patching import patch_on
from sweeper.shadow.private import private_leaves
from sweeper.shadow.room import LEAST_BUDGET

# A new shadow and its check take about as long as a few steps. So many are free, and then one for each so many uses.
FREE_SHADOWS = 8
USES_PER_SHADOW = 50
UNCOMPARED = ("compile", "graphs")  # no twin runs them, so they are the first suspects when a real pass fails


@dataclass
class Terms:
    """What a loop asks of a shadow."""

    setup: Setup
    say: Callable[[str], None]  # is told of each surprise
    limits: Check = field(default_factory=Check)
    asks_for_precision: bool = True  # otherwise the script's own is kept
    autocast: Dtype | None = None  # that the script runs its model under
    facts: dict[str, Any] = field(default_factory=dict)  # fields of `Target`, which a cell sets
    upcasts_outputs: bool = True  # the script's autocast is accelerate's, which does; torch's does not


@dataclass
class _Built:
    """A setup that has been set aside, with what is known of it."""

    setup: Setup
    live: Live | None = None
    verdicts: dict[object, Findings] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    writes_state: bool = False
    with_head: bool = False


class Shadow:
    """Nothing runs under it until `admit` has checked that kind of work on the model as it is now."""

    def __init__(self, model: nn.Module, terms: Terms) -> None:
        self.model = uncompiled(model)
        self.terms = terms
        self.setup = terms.setup
        self.live: Live | None = None
        self.in_place = sharding.is_sharded(model)
        self.generation = 0  # counts the changes to the model that needed a new shadow
        self.stopped: str | None = None  # why the rest of the run is as written
        self.used = False  # whether it has computed anything since a loop last cleared this
        self.check_s = 0.0
        self.proofs: list[str] = []
        self._excluded: dict[str, str] = {}  # the groups that the loop has no use for, and why
        self._failed: dict[str, str] = {}  # the groups that did not pass a check, and why
        self._dropped: dict[str, str] = {}  # the groups that were given up after a failure in training, and why
        self._verdicts: dict[object, Findings] = {}  # by kind of work
        self._last_change = ""  # to the model
        self._uses = 0
        self._depth = 0
        self._writes_state = False
        self._with_head = False
        self._longest = 1
        self._other: _Built | None = None  # while a setup is on trial: the one that it is compared with

    @property
    def left_out(self) -> dict[str, str]:
        if self.stopped:
            return dict.fromkeys(install.groups_of(self.setup), self.stopped)
        return self._dropped | self._failed | self._excluded

    @property
    def failed(self) -> dict[str, str]:
        """The groups that are left out because they could not run in any loop."""
        return self._dropped | self._failed

    @property
    def groups(self) -> list[str]:
        """The groups that are in use, in the order of application."""
        return [group for group in install.groups_of(self.setup) if group not in self.left_out]

    @property
    def shows_padding(self) -> bool:
        """Whether removing the padding has changed an output in any check so far."""
        return any(found.removed_padding and found.shows_padding for found in self._verdicts.values())

    @property
    def script_precision(self) -> Precision:
        return replace(precision.as_written(self.model, self.terms.autocast), copies=self.setup.precision.copies)

    @contextmanager
    def active(self, is_whole: bool = True) -> Iterator[None]:
        """The block of a training step, outside of which no option has any effect.

        Unless it `is_whole`, it has only a forward or a backward pass of a micro-batch that goes on.
        """
        self._depth += 1
        try:
            if self.live:
                self.live.switch_on()
            yield
        finally:
            self._depth -= 1
            if self.live and not self._depth:
                self.live.switch_off(ends_micro_batch=is_whole)
            elif self.live and is_whole:
                self.live.mirror.end_micro_batch()

    def refresh(self, together: bool = False) -> None:
        """Follow the model, or forget all checks if it has changed too much. With `together`, all ranks do alike."""
        self._uses += 1
        stale = None
        if self.live:
            self.live.update()
            stale = self.live.mirror.stale
        else:
            self.in_place = sharding.is_sharded(self.model)
        if together or self.in_place:
            stale = ranks.agreed(stale)
        if stale:
            self.generation += 1
            self._last_change = stale
            self.in_place = sharding.is_sharded(self.model)
            self._failed = {}
            self.release()

    def exclude(self, groups: dict[str, str]) -> None:
        """Leave these groups out for the loop's own reasons, in place of those that it named before."""
        if groups.keys() != self._excluded.keys():
            self.release()
        self._excluded = groups

    def verdict(self, kind: object) -> Findings | None:
        """What is known of a kind of work, if it needs no check now."""
        if self.stopped:
            return Findings(failure=self.stopped)
        if kind not in self._verdicts and self.generation > FREE_SHADOWS + self._uses // USES_PER_SHADOW:
            return Findings(failure=f"the model changes too often to be checked each time ({self._last_change})")
        return self._verdicts.get(kind)

    def admit(
        self, kind: object, trial: Trial, longest: int, rebatches: bool = False, together: bool = False
    ) -> Findings:
        """Check a kind of work, leave out what would change it, and build the live shadow.

        With `rebatches`, the loop forms the batches and the loss itself. With `together`, all ranks make this call.
        """
        began = time.monotonic()
        before = self.groups
        if self.live and self.in_place:
            self.live.switch_off()  # the check copies the model as the user has it
        self._failed |= self._unsupported()
        patched = patch_on(self.model)
        bench = Bench(self.model, {}, patched.hooks, patched.has_loss)
        found = Findings()

        def compare() -> None:
            nonlocal found
            setup = self._setup_of(self.groups)
            compiling = nullcontext() if self.check_s else starting.compiling_kernels(self.model, setup)
            with collector.only_new_objects(), compiling:
                bench.leaves = private_leaves(self.model)
                found = check(bench, trial, setup, self.groups, self.terms.limits, rebatches)

        # In a fixed segment, any small tensor that outlives the check would keep gigabytes of it reserved.
        stop_expanding = expand_segments(install.device_of(self.model))
        why = attempt(compare)
        stop_expanding()
        bench.leaves = {}
        found = _agreed(Findings(failure=why) if why else found, together or self.in_place)
        if not found.failure:
            self._failed |= found.left_out
            self._writes_state |= found.writes_state
            self._longest = max(self._longest, longest)
            is_outdated = self.groups != before or (rebatches and not (self._with_head or self.in_place))
            self._with_head |= rebatches and not self.in_place
            if is_outdated or not self.live:
                found.failure = self._build_what_works(together)
        if self.live and self._depth:
            self.live.switch_on()
        if not found.inconclusive:
            self._verdicts[kind] = found
        self.check_s += time.monotonic() - began
        return found

    def preview(self) -> list[str]:
        """Apply all options to a throwaway copy, and return their proofs. Raises `Unsupported` if one cannot act."""
        if self.in_place:
            return []
        setup = self._setup_of(self.groups)
        install.require_support(self.model, setup, self.groups, is_twin=False)
        patched = patch_on(self.model)
        bench = Bench(self.model, private_leaves(self.model), patched.hooks, patched.has_loss)
        return [*patched.proofs, *bench.proofs(setup, self.groups)]

    def switch(self, setup: Setup, on_trial: bool = False) -> None:
        """Take another setup from the next step on. One that is `on_trial` keeps the present one to return to.

        The checks so far still hold if the two differ only in what no twin runs, such as the budget or graphs.
        """
        if setup == self.setup:
            return
        with self.active():
            if self.live and not self.in_place:
                self.refresh()
        other = self._other
        self._other = None
        keeps_checks = self.live and not self.in_place and _as_checked(setup) == _as_checked(self.setup)
        present = self._set_aside()
        if other and other.live and other.setup == setup:
            self._take_up(other)
            keeps_checks = False
        else:
            _close(other)
            self.setup = setup
        if on_trial:
            self._other = present
        else:
            _close(present)
        if keeps_checks and not self.live:
            self._take_up(replace(present, setup=setup, live=None))
            self._failed |= self._unsupported()
            self._build_what_works(together=False)

    def end_trial(self) -> None:
        """Stay with the present setup."""
        _close(self._other)
        self._other = None

    def step_down(self, cause: str, out_of_memory: bool) -> bool:
        """After a real pass has failed, take a safer or leaner setup. Returns whether there was any to take."""
        leaner = _leaner(self.setup)
        suspects = [group for group in self.groups if group in UNCOMPARED]
        if self.stopped:
            return False
        if self._other and self.used:
            self.switch(self._other.setup)
            return True
        if out_of_memory and leaner != self.setup:
            self.setup = leaner
            self.generation = 0
        elif not self.used:
            return False
        elif suspects:
            self._dropped |= dict.fromkeys(suspects, f"a step failed with {cause}")
        else:
            self.stopped = f"a step under the setup failed with {cause}"
        self.release()
        return True

    def stop(self, why: str) -> None:
        """Leave the rest of the run as it is written."""
        self.stopped = why
        self.release()

    def release(self) -> None:
        """Give all memory back. With nothing left to follow the model, the next use is checked again."""
        self._drop_live()
        if self._other:
            _close(self._other)
            self._other = _Built(self._other.setup)
        self._verdicts = {}
        self._writes_state = self._with_head = False

    def _set_aside(self) -> "_Built":
        """Leave this shadow with nothing checked or built. What was is returned, without the memory that it held."""
        built = _Built(self.setup, self.live, self._verdicts, self._failed, self._writes_state, self._with_head)
        if self.live and (self.in_place or self.live.copies):
            self._drop_live()
            built.live = None
        elif self.live:
            self.live.switch_off()
            for change in self.live.applied.changes.values():
                change.release()
        self._take_up(_Built(self.setup))
        return built

    def _take_up(self, built: "_Built") -> None:
        self.setup = built.setup
        self.live = built.live
        self._verdicts = dict(built.verdicts)
        self._failed = dict(built.failed)
        self._writes_state = built.writes_state
        self._with_head = built.with_head
        if self.live:
            self.proofs = [*patch_on(self.model).proofs, *self.live.applied.proofs]
            with self.active():
                self.refresh()

    def _build_what_works(self, together: bool) -> str | None:
        """Build the live shadow with as many groups as work. Returns why none can be built, if so."""

        def problem(groups: list[str]) -> str | None:
            self._drop_live()
            why = attempt(partial(self._build, groups))
            return ranks.agreed(why) if together or self.in_place else why

        why = problem(self.groups)
        if why == OUT_OF_MEMORY and self.setup.precision.copies:
            self.setup = replace(self.setup, precision=replace(self.setup.precision, copies=False))
            self.terms.say("There is no room for 16-bit copies of the frozen weights, so they are cast on each use.")
            why = problem(self.groups)
        if why:
            self._failed |= each_failing(self.groups, problem)
            why = problem(self.groups)
        if why:
            self.release()
        return why

    def _drop_live(self) -> None:
        if self.live:
            self.live.close()
            self.live = None
            release_memory()

    def _build(self, groups: list[str]) -> None:
        setup = self._setup_of(groups)
        install.require_support(self.model, setup, groups, self.terms.facts.get("is_twin", False))
        facts = self.terms.facts | {"probes_precision": not self._writes_state}
        plan = Plan(setup, groups, self.script_precision, self._with_head, self._longest, facts)
        with collector.only_new_objects():
            self.live = Live(self.model, plan, self.terms.limits)
        self.proofs = [*patch_on(self.model).proofs, *self.live.applied.proofs]
        if self._depth:
            self.live.switch_on()

    def _setup_of(self, groups: list[str]) -> Setup:
        asked = self.terms.asks_for_precision and "precision" in groups
        chosen = precision.fitted(self.setup.precision, self.model) if asked else self.script_precision
        return replace(install.only(self.setup, groups), precision=chosen)

    def _unsupported(self) -> dict[str, str]:
        """The groups that cannot run on this model and device, whatever a comparison would show."""
        found: dict[str, str] = {}
        if self.in_place:
            found = sharding.obstacles(self.setup, install.LoadedModel().layers(install.unwrapped(self.model)))
        if self.terms.asks_for_precision:
            why = precision.obstacle(self.setup.precision, self.model)
            if self.in_place and self.terms.autocast not in (None, self.setup.precision.dtype):
                why = f"FSDP gathers the weights in the script's {self.terms.autocast}"
            found |= {"precision": why} if why else {}
        is_twin = self.terms.facts.get("is_twin", False)

        def problem(groups: list[str]) -> str | None:
            return attempt(lambda: install.require_support(self.model, self._setup_of(groups), groups, is_twin))

        groups = [group for group in self.groups if group not in found]
        return found | (each_failing(groups, problem) if problem(groups) else {})


def _close(built: _Built | None) -> None:
    if built and built.live:
        built.live.close()


def _as_checked(setup: Setup) -> Setup:
    """The setup without all that makes no difference to its start-up check."""
    plain = Setup()
    checkpointing = setup.checkpointing.on_short_batches()
    fusion = replace(setup.fusion, dequantised=0)
    return replace(setup, fusion=fusion, budget=plain.budget, graphs=plain.graphs, checkpointing=checkpointing)


def _agreed(found: Findings, together: bool) -> Findings:
    """The findings of all ranks. Ranks that took different steps would wait for each other for ever."""
    if not together:
        return found
    everyone = ranks.gather(found)
    left_out = {group: why for each in everyone for group, why in each.left_out.items()}
    return replace(next((each for each in everyone if each.failure), found), left_out=left_out)


def _leaner(setup: Setup) -> Setup:
    """The setup without the next thing that trades memory for speed."""
    lean = replace(setup, precision=replace(setup.precision, copies=False))
    if setup.fusion.dequantised:  # which gains least for its memory
        return replace(setup, fusion=replace(setup.fusion, dequantised=0))
    if setup.checkpointing.mode is not CheckpointMode.full:
        return replace(lean, checkpointing=Checkpointing(CheckpointMode.full))
    lean = replace(lean, graphs=Graphs())  # only now, since short steps are several times as slow without them
    if lean == setup and setup.budget_tokens > LEAST_BUDGET:
        return replace(lean, budget=Budget(max(LEAST_BUDGET, setup.budget_tokens // 4)))
    return lean
