"""A model's next-token logits for a batch of prompts, with its present weights. On a GPU each step is a replay."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sweeper.errors import Unsupported
from sweeper.kernels.checks import distance
from sweeper.kernels.graph import Graph
from sweeper.kernels.varlen import Bounds, placeholder_mask, to_device
from sweeper.models.attention import IMPLEMENTATION, VARLEN
from sweeper.models.dropout import has_dropout
from sweeper.models.masks import read_windows
from sweeper.models.state import State
from sweeper.options.generation.cache import Cache, FusedStep, Prefill, Step
from sweeper.options.graphs.replay_check import TOLERANCE, require_replayable
from sweeper.options.graphs.replaying import Replaying

# cuDNN would plan a kernel for every new length of prompt.
WITHOUT_PLANS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
SHORTEST = 128  # of the lengths over which a step attends


class Decoder(Replaying):
    """The graphs read the weights where they lie, and keep nothing that is made of them. No adapter is merged."""

    cache: Cache | None
    first_tokens = 1024  # of each answer, that a new cache has room for; it grows for any more

    def __init__(self, model: Any, device: torch.device, uses_triton: bool = False) -> None:
        super().__init__(model)
        self.uses_triton = uses_triton
        self.device = device
        self.captures_graphs = device.type == "cuda"
        self.windows = read_windows(model, device)
        if not (self.windows and all(window.causal for window in self.windows.values())):
            raise Unsupported("the model's attention is not causal, or takes no keywords")
        self.generations = 0

    def release(self) -> None:
        super().release()
        self.cache = None

    def free_cache(self) -> None:
        """Give up the cache and the graphs that read it. What has been checked still holds."""
        self.pools = []
        self.cache = None

    def pooled_bytes(self) -> int:
        return super().pooled_bytes() if self.pools else 0

    @property
    def cache_bytes(self) -> int:
        return self.cache.nbytes if self.cache else 0

    @contextmanager
    def attending(self) -> Iterator[None]:
        """The block of one generation."""
        model: Any = self.module
        before = model.config._attn_implementation
        kind = self.device.type
        autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        model.set_attn_implementation(IMPLEMENTATION)
        try:
            with (
                torch.no_grad(),
                torch.autocast(kind, *autocast, cache_enabled=False),  # a graph would never see a cached cast change
                sdpa_kernel(WITHOUT_PLANS),
            ):
                yield
        finally:
            model.set_attn_implementation(before)

    def prefill(self, prompts: list[tuple[int, ...]], most_tokens: int) -> Tensor:
        """Begin answers of at most so many tokens. Returns the logits of each one's first."""
        self.generations += 1
        self.captures = 0
        lengths = np.array(list(map(len, prompts)))
        self._positions = to_device(lengths, self.device)
        self._longest = int(lengths.max())
        self._state: State | None = None
        capacity = _bucket(self._longest + min(most_tokens, self.first_tokens))
        if not self.cache or self.cache.rows != len(prompts) or self.cache.capacity < capacity:
            self.free_cache()
            self.cache = Cache(self.windows, len(prompts), capacity)

        has_own_masks = self.module.training and has_dropout(self.module)
        distinct = prompts if has_own_masks else list(dict.fromkeys(prompts))
        owners = np.arange(len(prompts)) if has_own_masks else np.array(list(map(distinct.index, prompts)))
        bounds = Bounds(list(map(len, distinct)), self.device)
        lasts = np.cumsum(bounds.lengths) - 1
        firsts = lasts[owners] - lengths + 1
        sources = np.minimum(firsts[:, None] + np.arange(self._longest), lasts[owners, None])
        ids = to_device(np.concatenate(distinct), self.device)
        positions = to_device(np.concatenate([np.arange(length) for length in bounds.lengths]), self.device)
        attention = Prefill(self.cache, bounds, to_device(sources, self.device))
        logits = self._logits(ids[None], positions[None], attention, logits_to_keep=to_device(lasts, self.device))
        if attention.seen != self.windows.keys():
            raise Unsupported("the model does not pass its keywords on to each attention layer")
        return logits[0, to_device(owners, self.device)]

    def step(self, tokens: Tensor) -> Tensor:
        """Add one token to each row. Returns the logits of the next."""
        assert self.cache
        visible = _bucket(self._longest + 1)
        if visible > self.cache.capacity:
            self.pools = []
            self.cache.grow(_bucket(2 * self.cache.capacity))
        if self.uses_triton:  # then one graph serves all lengths
            visible = self.cache.capacity
        function = partial(self._decode, self.cache, visible)
        inputs = [tokens, self._positions]
        (logits,) = self._replay(function, inputs, visible) if self.captures_graphs else function(inputs)
        self._positions = self._positions + 1
        self._longest += 1
        return logits

    def _decode(self, cache: Cache, visible: int, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        tokens, positions = inputs
        attention = (FusedStep if self.uses_triton else Step)(cache, positions, visible)
        return [self._logits(tokens[:, None], positions[:, None], attention)[:, 0]]

    def _logits(self, ids: Tensor, positions: Tensor, attention: Prefill | Step, **keywords: Any) -> Tensor:
        mask = placeholder_mask(ids.shape[1], self.device)
        keywords |= {VARLEN: attention, "use_cache": False, "return_dict": True}
        return self.forward(input_ids=ids, position_ids=positions, attention_mask=mask, **keywords).logits

    def _replay(self, function: Any, inputs: list[Tensor], visible: int) -> Sequence[Tensor]:
        is_first = self._state is None  # no code of the script's runs between the steps of one generation
        if self._state is None:
            if not self._known_state():
                super().release()  # the graphs of earlier states
            self._state = self._checked_state(
                (), partial(require_replayable, self.module, function, inputs, self._scratch)
            )
        pool = self._free_pool()
        if (self._state, visible) not in pool.graphs:
            self._count_capture()
            with torch.random.fork_rng([self.device]):
                function(inputs)  # libraries plan for a new shape, which they cannot do in a capture
            pool.graphs[self._state, visible] = function, Graph(function, inputs, [], pool.handle, self.scratch)
        _, graph = pool.graphs[self._state, visible]
        if is_first and self.generations.bit_count() == 1:
            self._require_current(function, graph, inputs)
        self.replays += 1
        return graph(inputs, [])

    def _require_current(self, function: Any, graph: Graph, inputs: list[Tensor]) -> None:
        """Compare a replay with an eager step, now that the weights have moved."""
        with torch.random.fork_rng([self.device]):
            (expected,) = function(inputs)
        with torch.random.fork_rng([self.device]):
            (found,) = graph(inputs, [])
        error = float(distance(found.float(), expected.float()))
        if expected.isfinite().all() and not error <= TOLERANCE:
            raise Unsupported(f"a replayed step's logits are off by {error:.2g}")


def _bucket(tokens: int) -> int:
    """The next of two lengths per doubling. Each has a graph."""
    step = max(SHORTEST, 2 ** math.floor(math.log2(tokens)) // 2)
    return math.ceil(tokens / step) * step
