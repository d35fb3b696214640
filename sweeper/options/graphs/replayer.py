"""Replaying a backbone from CUDA graphs, one for each state of the model and each bucket of packed tokens."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_unflatten

from sweeper.errors import Unsupported, warn
from sweeper.kernels.checks import KernelChecks
from sweeper.kernels.graph import Graph
from sweeper.kernels.varlen import BOUNDS
from sweeper.models.state import State
from sweeper.models.traversal import on_new_leaves
from sweeper.options.graphs.buckets import SMALLEST_BUCKET, Pass, Row, SharedKeys, bucket, fillers, power_of_two
from sweeper.options.graphs.replay_check import require_replayable
from sweeper.options.graphs.replaying import Pool, Replaying

HEADROOM = 1.25  # a pool is made for rows this much larger than any so far, within the token budget


class Replayer(Replaying):
    """Takes the place of a backbone's forward. Calls that bring no bounds, such as generating, pass through."""

    def __init__(
        self,
        backbone: nn.Module,
        budget: int,
        checks: KernelChecks,
        batch_of: Callable[[int], AbstractContextManager[Any]],
    ) -> None:
        """`batch_of` tells the other options a batch's size, on which alone they may depend."""
        super().__init__(backbone)
        self.budget = budget
        self.checks = checks
        self.batch_of = batch_of
        self.sequences, self.longest = 1, SMALLEST_BUCKET  # the limits of new graphs, which only grow
        self.shared = SharedKeys(SMALLEST_BUCKET, SMALLEST_BUCKET)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args or BOUNDS not in kwargs or (self.checks.recording and not torch.is_grad_enabled()):
            return self.forward(*args, **kwargs)
        if self.checks.recording:  # a kernel's inputs cannot be recorded inside a graph
            with torch.no_grad(), torch.random.fork_rng([torch.cuda.current_device()]):
                self.forward(**kwargs)
        try:
            with self.checks.record(False):
                return self._replay(Row.of(kwargs))
        except Unsupported as error:
            if not self.replays:
                raise
            if str(error) not in self.causes:
                self.causes.add(str(error))
                warn(f"Some passes run without CUDA graphs: {error}.")
        return self.forward(**kwargs)

    def _replay(self, row: Row) -> Any:
        if torch._C._autograd._top_saved_tensors_default_hooks(True):
            raise Unsupported("activations are offloaded or recomputed outside the backbone")
        state = self._checked_state(row.kind, partial(self._require_replayable, row))
        size = bucket(row.tokens)
        pool = self._free_pool()
        if torch.is_grad_enabled() and size > pool.most_tokens:
            # Smaller graphs can reuse a larger one's blocks, but not the other way round. So start again.
            self._require_captures_left()
            most = max(size, bucket(self._pool_tokens(size)))
            self.pools[self.pools.index(pool)] = pool = Pool(most_tokens=most)
            self._capture(pool, state, row, most)
        function, graph = pool.graphs.get((state, row.kind, size), (None, None))
        if not (function and graph and function.takes(row)):
            function, graph = self._capture(pool, state, row, size)
        outputs = graph(function.tensors(row), self.states[state] if torch.is_grad_enabled() else [])
        self.replays += 1
        return tree_unflatten([each[:, : row.tokens] for each in outputs], function.structure)

    def _pool_tokens(self, size: int) -> int:
        """A pool that would nearly reach the budget takes all of it, since each new one captures every graph again."""
        wanted = HEADROOM * size
        return self.budget if HEADROOM * wanted >= self.budget else int(wanted)

    def _capture(self, pool: Pool, state: State, row: Row, size: int) -> tuple[Pass, Graph]:
        self._count_capture()
        self.longest = max(self.longest, power_of_two(max(row.lengths)))
        self.sequences = max(self.sequences, power_of_two(len(row.lengths) + fillers(size, self.longest)))
        function = Pass(self.forward, list(row.per_token), row.constants, size, self.sequences, min(size, self.longest))
        if row.paths:
            function.shared = self.shared = self.shared.grown_for(row)
        fits_pool = bool(pool.graphs) and size <= pool.most_tokens
        with self.batch_of(size), on_new_leaves(self.module) as weights:
            scratch = self._scratch(weights)
            graph = Graph(function, function.tensors(row), weights, pool.handle, scratch, fits_pool=fits_pool)
        pool.graphs[state, row.kind, size] = function, graph
        return function, graph

    def _require_replayable(self, row: Row) -> None:
        function = Pass(self.forward, list(row.per_token), row.constants, SMALLEST_BUCKET, 4, SMALLEST_BUCKET)
        function.shared = SharedKeys(SMALLEST_BUCKET, SMALLEST_BUCKET) if row.paths else None
        inputs = function.tensors(row.cut(SMALLEST_BUCKET))
        with self.batch_of(bucket(row.tokens)):
            require_replayable(self.module, function, inputs, self._scratch)
