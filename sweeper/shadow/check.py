"""The start-up check: which of a setup's options compute a trial as the user's model does by itself."""

import gc
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from transformers import PreTrainedModel

from sweeper.batching.layout import NotUnderstood
from sweeper.config import Check
from sweeper.errors import BadInput, Unsupported, is_out_of_memory, summary
from sweeper.kernels.allocator import empty_cache
from sweeper.models.dropout import coarse_dropout
from sweeper.options.checkpointing import CheckpointMode
from sweeper.options.setup import Setup
from sweeper.shadow import install
from sweeper.shadow.observing import Bench, Observation, Trial, difference, difference_in_outputs, output_errors

OUT_OF_MEMORY = "out of memory"
RECOMPUTING = ("checkpointing", "tiling")
# These never run the model on made-up tokens, run a layer twice, or change what a layer is given.
SAFE_WITH_STATE = ("precision", "budget", "compile", "deterministic")

Problem = Callable[[list[str]], str | None]  # what is wrong with running these option groups, if anything


@dataclass
class Findings:
    left_out: dict[str, str] = field(default_factory=dict)  # the groups that failed, and why
    failure: str | None = None  # why the trial cannot run under the setup at all
    cannot_run: bool = False  # the failure is an error of the script's own pass, which shortened inputs may cause
    differs: bool = False  # the failure is that its result is another, even without any option
    inconclusive: bool = False  # the script's own result is NaN or inf, so a later batch must decide
    writes_state: bool = False  # the model's forward pass does
    removed_padding: bool = False  # the setup did so in the trial
    shows_padding: bool = False  # and that changed outputs at padded positions, which a loss might read


class _OutOfMemory(Exception):
    """The check ran out of memory, which says nothing about an option."""


def check(bench: Bench, trial: Trial, setup: Setup, groups: list[str], limits: Check, rebatches: bool) -> Findings:
    """Compare the trial under these groups with the script's own, in smaller forms if memory is short.

    With `rebatches`, the setup calls the model on other batches than the script, so the model must not notice.
    """
    remaining: Trial | None = trial
    while remaining:
        try:
            return _Comparison(bench, remaining, setup, limits).run(groups, rebatches)
        except _OutOfMemory:
            remaining = remaining.smaller()
        finally:
            release_memory()
    return Findings(failure="the start-up check ran out of memory")


class _Comparison:
    true: Observation

    def __init__(self, bench: Bench, trial: Trial, setup: Setup, limits: Check) -> None:
        self.bench = bench
        self.trial = trial
        self.setup = setup
        self.limits = limits
        self.found = Findings()
        self.noise = cache(partial(bench.plain, trial, scale=1 / 3))  # which changes every rounding, and no maths

    def run(self, groups: list[str], rebatches: bool) -> Findings:
        found = self.found
        why = _attempt_in_memory(self._observe_script)
        if why:
            return Findings(failure=f"the model cannot be checked: {why}", cannot_run=True)
        if not self.true.is_finite:
            return Findings(failure="the script's own result is NaN or inf", inconclusive=True)
        found.writes_state = bool(self.true.written)
        if rebatches:
            found.failure = _attempt_in_memory(self._why_batches_matter)
            if found.failure:
                return found

        found.left_out = self._ruled_out(groups)
        candidates = [group for group in groups if group not in found.left_out]
        why = self._problem(candidates)
        if why and self._problem([]):
            found.failure = why
            found.differs = True
        elif why:
            found.left_out |= each_failing(candidates, self._problem)
        return found

    def _observe_script(self) -> None:
        self.true = self.bench.plain(self.trial)

    def _why_batches_matter(self) -> str | None:
        true = self.true
        if true.written:
            return _writes(true.written)
        if true.hook_calls:
            return f"`{true.hook_calls[0][0]}` has a hook, which sees each of the trainer's batches"
        rate = coarse_dropout(self.bench.model)
        if rate:
            return _drops_rows(rate)
        if true.drew_random_numbers:
            other_seed = self.bench.plain(self.trial, seed=1)
            if difference(other_seed, true, self.limits, self.noise):
                return "the trainer's step is random in other ways than dropout"
        return None

    def _ruled_out(self, groups: list[str]) -> dict[str, str]:
        """The groups that would change what no comparison of one pass, with dropout off, can show."""
        setup = self.setup
        found = {}
        inner = install.unwrapped(self.bench.model)
        if setup.checkpointing.mode is CheckpointMode.none and not isinstance(inner, PreTrainedModel):
            groups = [group for group in groups if group != "checkpointing"]  # there it switches nothing off
        if self.true.written:
            harmless = set(SAFE_WITH_STATE)
            if not (install.reads_tokens(inner) or self.true.wrote_outside):
                harmless.add("graphs")  # which then replay the writes to buffers, and refuse any other
            if not setup.fusion.of_loss_or_lora:
                harmless.add("fusion")
            if not (setup.kernels.liger or setup.kernels.fla):  # a patch is on the model already
                harmless.add("kernels")
            found = {group: _writes(self.true.written) for group in groups if group not in harmless}
        in_layers = {module for layer in install.LoadedModel().layers(inner) for module in layer.modules()}
        modules = dict(self.bench.model.named_modules())
        hooked = next((name for name, _ in self.true.hook_calls if modules.get(name) in in_layers), None)
        if hooked:
            found |= dict.fromkeys(
                RECOMPUTING, f"`{hooked}` has a hook, which would be called a different number of times"
            )
        rate = coarse_dropout(self.bench.model)
        if rate and setup.packed:
            found["batching"] = _drops_rows(rate)
        return {group: why for group, why in found.items() if group in groups}

    def _problem(self, groups: list[str]) -> str | None:
        return _attempt_in_memory(partial(self._compare, groups))

    def _compare(self, groups: list[str]) -> str | None:
        own = self.bench.twin(self.trial, self.setup, groups)
        why = difference(own, self.true, self.limits, self.noise)
        if not why and "fusion" in groups and self.setup.fusion.channels_last:
            why = difference_in_outputs(self.bench.in_channels_last(self.trial), self.true, self.limits)
        if not why:
            errors = output_errors(own.outputs.whole, self.true.outputs.whole).values()
            same_everywhere = all(error <= self.limits.logic_tolerance for error in errors)
            self.found.removed_padding = own.removed_padding
            self.found.shows_padding = bool(own.hook_calls) or not same_everywhere
        return why


def each_failing(groups: Collection[str], problem: Problem) -> dict[str, str]:
    """Each group that fails beside the working ones before it, with the cause."""
    left_out: dict[str, str] = {}
    kept: list[str] = []
    for group in groups:
        why = problem([*kept, group])
        if why:
            left_out[group] = why
        else:
            kept.append(group)
    return left_out


def attempt(work: Callable[[], str | None]) -> str | None:
    """What `work` finds wrong. An option may break a model in any way, so any error is a cause."""
    try:
        return work()
    except (Unsupported, BadInput, NotUnderstood) as error:
        return str(error)
    except Exception as error:
        return OUT_OF_MEMORY if is_out_of_memory(error) else f"it fails with {summary(error)}"


def release_memory() -> None:
    """Give the GPU back what a dropped shadow or a failed pass has held."""
    if torch.cuda.is_initialized():
        gc.collect()
        empty_cache()


def _attempt_in_memory(work: Callable[[], str | None]) -> str | None:
    why = attempt(work)
    if why == OUT_OF_MEMORY:
        raise _OutOfMemory
    return why


def _writes(state: str) -> str:
    return f"the model's forward pass writes {state}, and so must run as often, and on the same batches"


def _drops_rows(rate: str) -> str:
    return f"what {rate} drops depends on the batch"
