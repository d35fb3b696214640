"""Attention for generating, on a static cache in which each row's tokens lie at their own positions.

A model hands its attention calls to a `Prefill` or a `Step`, as it does to `Varlen` in training.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import StaticLayer

from sweeper.errors import Unsupported
from sweeper.kernels import varlen
from sweeper.kernels.varlen import Bounds
from sweeper.models.masks import Windows


class Cache:
    def __init__(self, windows: Windows, rows: int, capacity: int) -> None:
        self.windows = windows
        self.rows = rows
        self.capacity = capacity
        self.layers: dict[nn.Module, Any] = {}  # by attention module: its StaticLayer

    @property
    def nbytes(self) -> int:
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self.layers.values())

    def begin_with(self, module: nn.Module, keys: Tensor, values: Tensor) -> None:
        """Write each row's first tokens. Both tensors are (rows, heads, tokens, head size)."""
        layer = self.layers.get(module)
        if layer is None:
            self.layers[module] = layer = StaticLayer(self.capacity)
            layer.update(keys, values)
            return
        for stored, new in ((layer.keys, keys), (layer.values, values)):
            stored[:, :, : new.shape[2]] = new
            stored[:, :, new.shape[2] :] = 0  # a NaN from an earlier overflow would pass through any mask

    def grow(self, capacity: int) -> None:
        self.capacity = capacity
        for module in list(self.layers):
            old = self.layers.pop(module)
            self.begin_with(module, old.keys, old.values)


@dataclass
class Prefill:
    """Attention over the distinct prompts, which are packed into one row."""

    cache: Cache
    bounds: Bounds
    sources: Tensor  # for each row of the cache and each position: the token of the packed row that it holds
    seen: set[nn.Module] = field(default_factory=set)

    def attend(self, module: nn.Module, _: object, heads: list[Tensor], options: dict[str, Any]) -> Tensor:
        if module in self.seen:
            raise Unsupported("the model calls one attention module twice in a pass")
        self.seen.add(module)
        query, keys, values = _in_one_dtype(heads)
        self.cache.begin_with(module, keys[self.sources].transpose(1, 2), values[self.sources].transpose(1, 2))
        scale, dropout = _scale_and_dropout(query, options)
        call = varlen.Call(self.bounds, scale, self.cache.windows[module].size, None, dropout)
        return varlen.plain(call, query, keys, values)


class Step:
    """Attention for one new token in each row.

    Taking it twice changes nothing, and nothing in it waits for the device.
    """

    def __init__(self, cache: Cache, positions: Tensor, visible: int) -> None:
        """`visible` is more than any of the `positions`. The rest of the cache is not read."""
        self.cache = cache
        self.positions = positions
        self.visible = visible
        self.rows = torch.arange(len(positions), device=positions.device)
        self._masks: dict[int | None, Tensor] = {}  # by window

    def attend(self, module: nn.Module, _: object, heads: list[Tensor], options: dict[str, Any]) -> Tensor:
        query, key, value = _in_one_dtype(heads)
        layer = self.cache.layers[module]
        layer.keys[self.rows, :, self.positions] = key
        layer.values[self.rows, :, self.positions] = value
        scale, dropout = _scale_and_dropout(query, options)
        # The heads that share a key head pose as its queries, so that the cache need not be repeated for them.
        output = F.scaled_dot_product_attention(
            query.unflatten(1, (key.shape[1], -1)),
            layer.keys[:, :, : self.visible],
            layer.values[:, :, : self.visible],
            self._mask(self.cache.windows[module].size, query.dtype),
            dropout,
            scale=scale,
        )
        return output.flatten(1, 2)

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """Additive, since sdpa would convert any other in each layer."""
        if window not in self._masks:
            behind = self.positions[:, None] - torch.arange(self.visible, device=self.positions.device)
            hidden = (behind < 0) | (behind >= (window or self.visible))
            self._masks[window] = torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, -torch.inf)[:, None, None]
        return self._masks[window]


class FusedStep(Step):
    """The same in one kernel for each layer, which reads only as far as each row's position. It has no dropout."""

    def attend(self, module: nn.Module, _: object, heads: list[Tensor], options: dict[str, Any]) -> Tensor:
        from sweeper.kernels.triton import decoding

        scale, dropout = _scale_and_dropout(heads[0], options)
        if dropout or heads[1].shape != heads[2].shape:
            return super().attend(module, _, heads, options)
        layer = self.cache.layers[module]
        window = self.cache.windows[module].size
        return decoding.attention(_in_one_dtype(heads), layer.keys, layer.values, self.positions, scale, window)


def _in_one_dtype(heads: list[Tensor]) -> list[Tensor]:
    """The values' own. Under autocast, RoPE may leave the others in fp32, and sdpa would cast them."""
    return [each.to(heads[2].dtype) for each in heads]


def _scale_and_dropout(query: Tensor, options: dict[str, Any]) -> tuple[float, float]:
    if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise Unsupported("the model's attention has a soft cap, sinks or biases")
    return options.get("scaling") or query.shape[2] ** -0.5, options.get("dropout") or 0.0
