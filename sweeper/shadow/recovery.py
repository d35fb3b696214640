"""Running a piece of training again, under a safer setup, after it has failed."""

import dis
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from sweeper.errors import BadInput, is_out_of_memory, summary
from sweeper.kernels.generators import Generators
from sweeper.libraries import LIBRARIES
from sweeper.shadow.check import release_memory
from sweeper.shadow.shadow import Shadow

T = TypeVar("T")

CHEAP_ELEMENTS = 2**27  # gradients of up to this many are always copied before a micro-batch; an adapter's are


class Backup:
    """The gradients and the random generators as they are before a micro-batch."""

    def __init__(self, weights: Iterable[Tensor], device: torch.device, required: bool = False) -> None:
        """Large gradients are copied only if `required`. Otherwise they can be restored only while untouched."""
        self.generators = Generators(device)
        self.weights = list(weights)
        self.gradients = {weight: weight.grad for weight in self.weights if weight.grad is not None}
        self.versions = [gradient._version for gradient in self.gradients.values()]
        self.copies: Sequence[Tensor] = ()
        if self.gradients and (required or sum(map(torch.numel, self.gradients.values())) <= CHEAP_ELEMENTS):
            self.copies = torch._foreach_mul(list(self.gradients.values()), 1)

    @property
    def is_lasting(self) -> bool:
        """Whether it stays complete through a backward pass."""
        return bool(self.copies) or not self.gradients

    @property
    def is_complete(self) -> bool:
        return bool(self.copies) or self.versions == [gradient._version for gradient in self.gradients.values()]

    def restore(self) -> None:
        self.generators.restore()
        for gradient, values in zip(self.gradients.values(), self.copies, strict=False):
            gradient.copy_(values)
        for weight in self.weights:
            weight.grad = self.gradients.get(weight)


def recovering(
    shadows: Sequence[Shadow],
    work: Callable[[], T],
    restore: Callable[[], None],
    what: str,
    can_restore: Callable[[], bool] = lambda: True,
) -> T:
    """Run `work`. While it fails and a shadow can step down, call `restore` and run it again."""
    used_before = [shadow.used for shadow in shadows]
    try:
        while True:
            for shadow in shadows:
                shadow.used = False
            try:
                return work()
            except Exception as error:
                cause = summary(error)
                if _is_the_scripts_own(error) or not can_restore():
                    raise
                stepped_down = [shadow.step_down(cause, is_out_of_memory(error)) for shadow in shadows]
                if not any(stepped_down):
                    raise
            # Outside the handler, whose traceback holds the failed pass's activations.
            restore()
            release_memory()
            how = "as the script wrote it" if shadows[0].stopped else "under a leaner setup"
            shadows[0].terms.say(f"{what} failed with {cause}. It is run again, {how}, and so is the rest.")
    finally:
        for shadow, used in zip(shadows, used_before, strict=True):
            shadow.used = (shadow.used or used) and not shadow.stopped


def _is_the_scripts_own(error: Exception) -> bool:
    """Whether the script has raised it on purpose, as to stop early or on a signal. A second run might swallow that."""
    if isinstance(error, BadInput):
        return True
    if isinstance(error, AssertionError) or is_out_of_memory(error):
        return False
    last = error.__traceback__
    assert last
    while last.tb_next:
        last = last.tb_next
    frame = last.tb_frame
    in_library = str(frame.f_globals.get("__name__")).partition(".")[0] in LIBRARIES
    return not in_library and dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
