"""A function of each token apart, such as an MLP, on one tile of tokens at a time.

Only its input is kept, and the backward pass recomputes each tile. So its own activations exist for one tile at most.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import get_device_states, set_device_states

Function = Callable[[Tensor], Tensor]  # from (1, tokens, width) to the same shape


def tiled(function: Function, x: Tensor, weights: Sequence[Tensor], most_tokens: int) -> Tensor:
    """`function` on all tokens of `x`. `weights` are the trainable tensors that it reads.

    The input is saved before anything is computed. Checkpointing stops recomputing a layer at its last saved tensor, so
    a layer that ends with this function computes it twice in all, as it would without tiles.
    """
    rows = x.reshape(1, -1, x.shape[-1])
    tiles = -(-rows.shape[1] // most_tokens)
    recomputed = _Recomputed.apply(function, tiles, rows, *weights)
    return _Computed.apply(function, tiles, rows.detach(), recomputed).view(x.shape)


class _Recomputed(torch.autograd.Function):
    """The backward pass. Its output is a placeholder, which takes no memory."""

    @staticmethod
    def forward(ctx: Any, function: Function, tiles: int, x: Tensor, *weights: Tensor) -> Tensor:
        device = x.device.type
        ctx.function = function
        ctx.tiles = tiles
        ctx.weights = weights
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device), False
        ctx.random_state = torch.get_rng_state(), *get_device_states(x)
        ctx.save_for_backward(x)
        return x.new_empty(()).expand(x.shape)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        host_state, devices, device_states = ctx.random_state
        to_x = torch.empty_like(x)
        to_weights = list[Any]([None] * len(ctx.weights))
        with torch.random.fork_rng(devices), ExitStack() as stack:  # dropout draws the masks of the forward pass again
            for hooks in filter(None, (weight._backward_hooks for weight in ctx.weights)):
                stack.enter_context(patch.dict(hooks, clear=True))  # they get the sum, and not each tile's part too
            torch.set_rng_state(host_state)
            set_device_states(devices, device_states, device_type=x.device.type)
            parts = (each.tensor_split(ctx.tiles, 1) for each in (x.detach(), upstream, to_x))
            for tile, own_upstream, to_tile in zip(*parts, strict=True):
                with torch.enable_grad(), torch.autocast(*ctx.autocast):
                    output = ctx.function(tile := tile.detach().requires_grad_())
                first, *others = torch.autograd.grad(
                    output, [tile, *ctx.weights], own_upstream.to(output.dtype), allow_unused=True
                )
                to_tile.copy_(first)
                to_weights = list(map(_added, to_weights, others))
        return None, None, to_x, *to_weights


class _Computed(torch.autograd.Function):
    """The forward pass, which hands its gradient to the placeholder."""

    @staticmethod
    def forward(ctx: Any, function: Function, tiles: int, x: Tensor, placeholder: Tensor) -> Tensor:
        whole = None
        start = 0
        # With gradients on, as in the recomputation, or the function may take another path and draw other masks.
        with torch.enable_grad(), saved_tensors_hooks(lambda _: None, lambda _: placeholder):
            for tile in x.tensor_split(tiles, 1):
                output = function(tile.detach().requires_grad_()).detach()
                whole = output.new_empty(x.shape) if whole is None else whole
                whole[:, start : (start := start + tile.shape[1])] = output
        assert whole is not None
        return whole

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, upstream


def _added(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    """Add a tile's part in fp32, so that many tiles of 16 bits lose nothing."""
    if total is None or part is None:
        return total if part is None else part.to(torch.promote_types(part.dtype, torch.float32))
    return total.add_(part)
