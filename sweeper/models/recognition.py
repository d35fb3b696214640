"""Showing that a module computes what a known class of transformers does, by comparing their bytecode.

Names prove nothing: many families call their parts as Llama does, and scale, clip or reorder something inside them.
"""

import dis
from collections.abc import Iterable
from functools import cache
from types import CodeType
from typing import Any

from torch import nn

from sweeper.models.rebinding import as_function
from sweeper.models.traversal import has_hooks

DECORATING = ("transformers", "kernels")  # packages whose decorators leave a forward pass's maths as it is


def same_code(function: Any, *originals: Any) -> bool:
    """Whether it is transformers' own code, decorators included, and the same as one of these."""
    own = _instructions(function)
    return own is not None and own in map(_instructions, originals)


def is_ligers(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("liger_kernel.")


def computes_as(module: Any, *kinds: type[nn.Module]) -> bool:
    """Whether the module's forward pass is that of one of these classes, or Liger's replacement for it."""
    originals = [kind.forward for kind in kinds]
    return same_code(type(module).forward, *originals) and (
        is_ligers(module.forward) or same_code(module.forward, *originals)
    )


class Bypassed:
    """Modules that a fused kernel computes without calling them."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.forwards = [(module, type(module).forward, vars(module).get("forward")) for module in modules]

    def unchanged(self) -> bool:
        """Whether that still skips nothing. Training may add a hook or a patch at any time."""
        return all(
            type(module).forward is of_class and vars(module).get("forward") is own and not has_hooks(module)
            for module, of_class, own in self.forwards
        )


def _instructions(function: Any) -> tuple[Any, ...] | None:
    function = as_function(getattr(function, "__func__", function))
    while _package_of(function) in DECORATING and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return _disassembled(function.__code__) if _package_of(function) == "transformers" else None


def _package_of(function: Any) -> str:
    """Where its code was written. `__module__` would not tell, since decorators copy it."""
    return str(getattr(function, "__globals__", {}).get("__package__")).partition(".")[0]


@cache
def _disassembled(code: CodeType) -> tuple[Any, ...]:
    return tuple((each.opname, each.argval) for each in dis.get_instructions(code))
