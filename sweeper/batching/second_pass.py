"""A packed call's outputs at padded positions, from a second pass that is taken only if the script reads them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from sweeper.batching.layout import Layout, is_per_token
from sweeper.kernels import generators
from sweeper.kernels.varlen import to_device
from sweeper.models.gaps import Gaps
from sweeper.models.recomputation import present_modes
from sweeper.models.traversal import on_new_leaves, trainable_weights


@dataclass
class OnRead:
    """What a loop does if its script reads the padding."""

    notify: Callable[[], None]
    as_in_call: Callable[[], AbstractContextManager[None]]  # a block with the model's state of the present call
    pin: Callable[[list[Tensor]], None]  # gives that state to the backward pass of these outputs
    completes: bool  # the script gets the real values; otherwise the loop runs its micro-batch again


def watched(outputs: Any, layout: Layout, on_read: OnRead, is_packed: bool) -> Any:
    """A call's outputs with the same values, which tell whether the script reads their padding."""
    gaps = Gaps(on_read.notify, completes=False, hold_real_values=not is_packed)

    def marked(output: Tensor) -> Tensor:
        if not is_per_token(output, layout):
            return output
        on_read.pin([output])
        return gaps.mark(output, _padding_of(output, layout))

    return tree_map_only(Tensor, marked, outputs)


class SecondPass:
    def __init__(
        self, backbone: nn.Module, forward: Callable[..., Any], inputs: dict[str, Any], layout: Layout, on_read: OnRead
    ) -> None:
        """`forward(**inputs)` is the call with its padding."""
        self._backbone = backbone
        self._weights = trainable_weights(backbone)  # PEFT freezes an adapter while it is switched off
        self._forward = forward
        self._inputs = tree_map_only(Tensor, torch.clone, inputs)  # the script may use its tensors again
        self._layout = layout
        self._on_read = on_read
        self._device = next(each for each in inputs.values() if isinstance(each, Tensor)).device
        self._modes = present_modes(self._device)
        self._seed = int(layout.tokens.sum())  # both of its runs must draw the same dropout masks
        self.is_read = False

    def behind(self, outputs: Any) -> Any:
        """The packed call's outputs, which turn to this pass for the values and the gradients at padded positions."""
        gaps = Gaps(self._note_read)  # which lives only as long as the outputs, and not as their graph
        leaves, structure = tree_flatten(outputs)
        sources = [*_differentiable(self._inputs), *self._weights]
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and is_per_token(leaf, self._layout):
                padding = _padding_of(leaf, self._layout)
                joined = _Joined.apply(self, index, padding, leaf, *sources)
                self._on_read.pin([joined])
                leaves[index] = gaps.mark(joined, padding, partial(self._output, index))
        return tree_unflatten(leaves, structure)

    def gradients(self, index: int, upstream: Tensor) -> list[Tensor | None]:
        """What this gradient of an output gives the inputs and the weights."""
        inputs = tree_map_only(Tensor, lambda each: each.detach().requires_grad_(each.requires_grad), self._inputs)
        with self._block(), on_new_leaves(self._backbone, self._weights) as weights:
            with self._modes():
                output = tree_leaves(self._forward(**inputs))[index]
            if output.requires_grad:
                output.backward(upstream.to(output.dtype))
        return [each.grad for each in (*_differentiable(inputs), *weights)]

    def _note_read(self) -> None:
        self.is_read = True
        self._on_read.notify()

    @cached_property
    def _values(self) -> list[Any]:
        with self._block(), self._modes(), torch.no_grad():
            return tree_leaves(self._forward(**self._inputs))

    def _output(self, index: int) -> Tensor:
        return self._values[index]

    @contextmanager
    def _block(self) -> Iterator[None]:
        with self._on_read.as_in_call(), generators.forked(self._device, self._seed):
            yield


class _Joined(torch.autograd.Function):
    """It takes the weights as inputs, so that each gets its whole gradient at once, as DDP requires."""

    @staticmethod
    def forward(ctx: Any, second: SecondPass, index: int, padding: Tensor, output: Tensor, *sources: Tensor) -> Tensor:
        ctx.second = second
        ctx.index = index
        ctx.padding = padding
        ctx.sources = len(sources)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        to_sources: list[Tensor | None] = [None] * ctx.sources
        if ctx.second.is_read:
            to_sources = ctx.second.gradients(ctx.index, upstream * ctx.padding)
        return None, None, None, upstream, *to_sources


def _differentiable(inputs: dict[str, Any]) -> list[Tensor]:
    return [each for each in inputs.values() if isinstance(each, Tensor) and each.requires_grad]


def _padding_of(output: Tensor, layout: Layout) -> Tensor:
    """A mask of the padded positions, in a shape that broadcasts to the output's."""
    leading = layout.shape if output.shape[:2] == layout.shape else (layout.size,)
    padding = to_device(1 - layout.mask(), output.device).bool()
    return padding.reshape(*leading, *[1] * (output.ndim - len(leading)))
