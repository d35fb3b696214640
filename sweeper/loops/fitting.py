"""Fitting a winner to the device and the batches that it meets, which need not be those that it was measured with."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sweeper.errors import Unsupported, warn
from sweeper.loops.sizes import Sizes
from sweeper.options.base import Context, Option
from sweeper.options.precision import Dtype, Precision
from sweeper.options.setup import SETUP_GROUPS, Setup
from sweeper.records import Choice, Winner
from sweeper.runtime import machine, ranks
from sweeper.shadow import install
from sweeper.shadow.room import Room, kept_tokens, usable_bytes

NOTICEABLY_LARGER = 1.25  # times the largest batch that was measured


def on_device(setup: Setup, model: Any, own_precision: Precision, asked: bool) -> Setup:
    """The setup with what it leaves open filled in, and each option in a form that can run here, if it has one."""
    context = install.context_of(model, setup)
    context.machine.versions = machine.versions() if setup.kernels.fla is None else {}
    lacks_bf16 = setup.precision.dtype is Dtype.bf16 and context.machine.before_ampere
    wanted = setup.precision
    if lacks_bf16 or not (asked and wanted.dtype):
        setup = replace(setup, precision=replace(own_precision, copies=wanted.copies))
    for group in SETUP_GROUPS:
        context = replace(context, setup=setup)
        option = setup.options[group].resolve(context)
        forms = (form for form in (option, *option.lesser_forms()) if _is_supported(group, form, setup, context))
        setup = setup.with_option(group, next(forms, option))
    return setup if asked else replace(setup, precision=wanted)


class Fitting:
    """Watches the size of each step, and says which setup it needs if that is larger than any before."""

    def __init__(self, winner: Winner, model: Any, say: Callable[[str], None]) -> None:
        self.winner = winner
        self.say = say
        self._largest = 0  # micro-batch so far
        self._warned = False
        self._room_gb = usable_bytes(install.device_of(model), winner.memory_limit_gb) / 1e9

    def setup_for(self, sizes: Sizes, setup: Setup, rebatches: bool, room: Callable[[], Room]) -> Setup:
        """All ranks call it together, and get the same setup."""
        everyone = ranks.gather(sizes)
        sizes = Sizes(*map(max, zip(*((each.step, each.batch, each.width) for each in everyone), strict=True)))
        self._name_larger_batches(sizes)
        tokens = sizes.micro_batch(setup, rebatches)
        if tokens <= self._largest:
            return setup
        self._largest = tokens
        if all(ranks.gather(tokens <= self._measured_tokens(rebatches))):
            return setup
        fits = ranks.gather(room().fitted_for_long(setup, sizes.step, sizes.unsplittable(rebatches)))
        fitted = min(fits, key=lambda each: (each.budget_tokens, kept_tokens(each, tokens)))
        if fitted != setup:
            cause = f"a micro-batch of {tokens:,} tokens in {self._room_gb:.3g} GB"
            self.say(f"To fit {cause}, the winner takes {changes(self.winner, setup, fitted)}.")
        return fitted

    def _measured_tokens(self, rebatches: bool) -> int:
        """The largest micro-batch that is known to fit here."""
        winner = self.winner
        script = self.winner.script
        if not winner.peak_memory_gb or winner.peak_memory_gb > self._room_gb:
            return 0
        if script and winner.measured_with_own_step:
            return script.largest_batch_tokens
        step_tokens = script.accumulation * script.largest_batch_tokens if script else winner.workload.step_tokens
        return max(winner.lengths.longest, min(winner.setup.budget_tokens, step_tokens or 0)) if rebatches else 0

    def _name_larger_batches(self, sizes: Sizes) -> None:
        script = self.winner.script
        if script and sizes.batch > NOTICEABLY_LARGER * script.largest_batch_tokens and not self._warned:
            self._warned = True
            if not ranks.own():
                measured = f"batches of at most {script.largest_batch_tokens:,} tokens"
                warn(f"The winner was found for {measured}, and one here has {sizes.batch:,}.")


def changes(winner: Winner, before: Setup, after: Setup) -> str:
    """The overrides that make one form of the winner's setup into another."""
    old, new = (Choice(winner.setup, winner.overrides).as_setup(each).overrides for each in (before, after))
    return " ".join(word for word in new if word not in old)


def _is_supported(group: str, option: Option, setup: Setup, context: Context) -> bool:
    try:
        option.require_support(replace(context, setup=setup.with_option(group, option)))
    except Unsupported:
        return False
    return True
