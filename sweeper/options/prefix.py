"""prefix: computing the tokens that several examples of a micro-batch begin with only once."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Self

from sweeper.errors import Unsupported
from sweeper.options.attention import PACKAGES, Backend
from sweeper.options.base import Change, Context, Option, refuse_first

PrefixMode = StrEnum("PrefixMode", "none shared")
WITH_DROPOUT = "prefix.with_dropout"
WORTH_SHARING = 1.1  # a step's tokens over those that are computed; gathering keys costs a part of less than that
HAS_DROPOUT = f"a shared token would get one dropout mask for all its examples; {WITH_DROPOUT}=true accepts that"


def dropout_advice(gain: float) -> list[str]:
    """What to tell the user of a job with dropout, whose steps have `gain` times the tokens that sharing computes."""
    if gain < WORTH_SHARING:
        return []
    return [
        f"Its examples begin alike, and dropout keeps them from sharing that. With {WITH_DROPOUT}=true, a step would "
        f"compute {gain:.1f}x fewer tokens, and a shared token would get one dropout mask."
    ]


@dataclass
class Prefix(Option):
    named_by = "mode"

    mode: PrefixMode = PrefixMode.none
    with_dropout: bool = False  # the expected gradient stays the same, and its noise does not

    @property
    def active(self) -> bool:
        return self.mode is PrefixMode.shared

    def is_worth_sharing(self, gain: float, has_dropout: bool) -> bool:
        """Whether a search should share prefixes. `gain` is a step's tokens over those that would be computed."""
        return gain >= WORTH_SHARING and (self.with_dropout or not has_dropout)

    def replacing(self, previous: Self) -> Self:
        return replace(self, with_dropout=self.with_dropout or previous.with_dropout)

    def require_support(self, context: Context) -> None:
        if not self.active:
            return
        context.require_causal_lm("prefix=shared")
        context.require_own_loop("prefix=shared")
        setup = context.setup
        model = context.model
        obstacles = {
            "needs batching=packed": not setup.packed,
            "needs sdpa or flash attention, which take more keys than queries": setup.attention.backend
            not in (Backend.sdpa, Backend.flash, *PACKAGES),
            "cannot fork the state of a recurrence or a convolution": model.linear_attention or model.convolves,
            "cannot serve a patch, which may read a row as one example after another": setup.kernels.patch,
        }
        refuse_first("prefix=shared", obstacles)

    def install(self, target: Any, change: Change) -> None:
        from sweeper.models import dropout, independence

        with target.autocast():
            independence.require_shareable(target.model, target.device, target.keywords)
            if not self.with_dropout and independence.draws_random_numbers(
                target.model, target.device, target.keywords
            ):
                raise Unsupported(HAS_DROPOUT)
        target.sharing = sharing = Sharing([] if self.with_dropout else dropout.idle_rates(target.model))
        change.proofs.append("prefix: a branch saw its own beginning, and nothing of its siblings")
        change.prove_step = sharing.prove


@dataclass
class Sharing:
    """Says whether the next micro-batch may share its prefixes, and counts what that has saved."""

    idle_rates: list[tuple[Any, str]]  # each a module and an attribute: dropout that the script may yet switch on
    is_suspended: bool = False
    tokens: int = 0  # of the examples
    computed: int = 0

    @property
    def is_on(self) -> bool:
        has_dropout = any(module.training and getattr(module, name) for module, name in self.idle_rates)
        return not (self.is_suspended or has_dropout)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """A block without sharing, for made-up batches that repeat an example in order to be large."""
        self.is_suspended = True
        try:
            yield
        finally:
            self.is_suspended = False

    def count(self, tokens: int, computed: int) -> None:
        self.tokens += tokens
        self.computed += computed

    def prove(self) -> list[str]:
        if self.tokens == self.computed:
            raise Unsupported("no two examples of the checked step begin alike, so there is no prefix to share")
        return [f"prefix: {self.tokens:,} tokens of examples were computed as {self.computed:,}"]
