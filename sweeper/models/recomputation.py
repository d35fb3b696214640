"""Running an operation again once its operands are complete, for the values and the gradient that it got wrong."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils._pytree import tree_leaves, tree_map_only


class Recomputation:
    """A call of one of torch's functions, whose result is wrong where `missing` is true."""

    def __init__(self, function: Any, args: Any, kwargs: Any, result: Tensor, missing: Tensor) -> None:
        """Use `self.result` in the place of `result`. Its gradient there follows the second run, if there is one."""
        self._function = function
        self._arguments = args, kwargs
        self._missing = missing
        self.result = result
        if result.requires_grad:
            self.result = _Switch.apply(result, *_differentiable(self._arguments))
        self._switch: Any = self.result.grad_fn

    def run(self) -> Tensor:
        # The views are where this run's graph ends, whatever is written to the operands later.
        args, kwargs = tree_map_only(Tensor, lambda each: each.view_as(each), self._arguments)
        result = self._function(*args, **kwargs)
        if self._switch:
            operands = list(map(get_gradient_edge, _differentiable((args, kwargs))))
            self._switch.second_run = _SecondRun(result, operands, self._missing)
        return result


@dataclass
class _SecondRun:
    result: Tensor
    operands: list[GradientEdge]
    missing: Tensor


class _Switch(torch.autograd.Function):
    """The choice is made in the backward pass, since a custom function takes its inputs' graph before it reads them."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *operands: Tensor) -> Tensor:
        ctx.second_run = None
        ctx.operands = len(operands)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        second = ctx.second_run
        if not second:
            return upstream, *[None] * ctx.operands
        to_operands = torch.autograd.grad(
            second.result,
            second.operands,
            upstream.masked_fill(~second.missing, 0),
            retain_graph=True,
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
        return upstream.masked_fill(second.missing, 0), *to_operands


def present_modes(device: torch.device) -> Callable[[], AbstractContextManager[None]]:
    """Returns a block in which gradients and autocast are as they are now."""
    with_gradients = torch.is_grad_enabled()
    autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)

    @contextmanager
    def modes() -> Iterator[None]:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(with_gradients),
            torch.autocast(device.type, *autocast, cache_enabled=False),
        ):
            yield

    return modes


def _differentiable(arguments: Any) -> list[Tensor]:
    return [each for each in tree_leaves(arguments) if isinstance(each, Tensor) and each.requires_grad]
