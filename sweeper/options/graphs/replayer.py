"""Replaying a backbone from CUDA graphs, one for each state of the model and each bucket of packed tokens."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_unflatten

from sweeper.errors import Unsupported
from sweeper.kernels.checks import KernelChecks
from sweeper.kernels.graph import Graph
from sweeper.kernels.varlen import BOUNDS
from sweeper.models.state import State
from sweeper.models.traversal import foreign_hooks
from sweeper.options.graphs.buckets import SMALLEST_BUCKET, Pass, Row, SharedKeys, bucket, fillers, power_of_two
from sweeper.options.graphs.replay_check import on_new_leaves, require_replayable

MOST_CAPTURES = 256
HEADROOM = 1.25  # a pool is made for rows this much larger than any so far, within the token budget


@dataclass(eq=False)
class Pool:
    """Graphs that share their memory, and so serve one forward and backward pass at a time."""

    graphs: dict[tuple[Any, ...], tuple[Pass, Graph]] = field(default_factory=dict)
    handle: Any = field(default_factory=torch.cuda.graph_pool_handle)
    most_tokens: int = 0  # of a graph with a backward pass

    @property
    def free(self) -> bool:
        return not any(graph.pending for _, graph in self.graphs.values())


class Replayer:
    """Takes the place of a backbone's forward. Calls that bring no bounds, such as generating, pass through."""

    def __init__(
        self,
        backbone: nn.Module,
        budget: int,
        checks: KernelChecks,
        batch_of: Callable[[int], AbstractContextManager[Any]],
    ) -> None:
        """`batch_of` tells the other options a batch's size, on which alone they may depend."""
        self.backbone, self.forward = backbone, backbone.forward
        self.budget, self.checks, self.batch_of = budget, checks, batch_of
        self.captures = self.replays = 0
        self.causes: set[str] = set()  # of eager passes
        self.sequences, self.longest = 1, SMALLEST_BUCKET  # the limits of new graphs, which only grow
        self.shared = SharedKeys(SMALLEST_BUCKET, SMALLEST_BUCKET)
        self.release()
        update_wrapper(self, self.forward, updated=())

    def release(self) -> None:
        self.pools: list[Pool] = []
        self.states: dict[State, list[Tensor]] = {}  # with the weights that train in each
        self.verdicts: dict[tuple[Any, ...], str | None] = {}  # by state and kind of row: why it cannot be replayed
        self.scratch = torch.empty(0)

    def pooled_bytes(self) -> int:
        handles = {tuple(pool.handle) for pool in self.pools}
        segments = (each for each in torch.cuda.memory_snapshot() if tuple(each["segment_pool_id"]) in handles)
        return sum(each["total_size"] - each["allocated_size"] for each in segments)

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
                warnings.warn(f"Some passes run without CUDA graphs: {error}.", stacklevel=2)
        return self.forward(**kwargs)

    def _replay(self, row: Row) -> Any:
        if torch._C._autograd._top_saved_tensors_default_hooks(True):
            raise Unsupported("activations are offloaded or recomputed outside the backbone")
        state, size = self._checked_state(row), bucket(row.tokens)
        if not (pool := next((pool for pool in self.pools if pool.free), None)):
            self.pools.append(pool := Pool())
        if torch.is_grad_enabled() and size > pool.most_tokens:
            # Smaller graphs can reuse a larger one's blocks, but not the other way round. So start again.
            self._require_captures_left()
            most = max(size, bucket(min(int(HEADROOM * size), self.budget)))
            self.pools[self.pools.index(pool)] = pool = Pool(most_tokens=most)
            self._capture(pool, state, row, most)
        function, graph = pool.graphs.get((state, row.kind, size), (None, None))
        if not (function and graph and function.takes(row)):
            function, graph = self._capture(pool, state, row, size)
        outputs = graph(function.tensors(row), self.states[state] if torch.is_grad_enabled() else [])
        self.replays += 1
        return tree_unflatten([each[:, : row.tokens] for each in outputs], function.structure)

    def _capture(self, pool: Pool, state: State, row: Row, size: int) -> tuple[Pass, Graph]:
        self._require_captures_left()
        self.captures += 1
        self.longest = max(self.longest, power_of_two(max(row.lengths)))
        self.sequences = max(self.sequences, power_of_two(len(row.lengths) + fillers(size, self.longest)))
        function = Pass(self.forward, list(row.per_token), row.constants, size, self.sequences, min(size, self.longest))
        if row.paths:
            function.shared = self.shared = self.shared.grown_for(row)
        with self.batch_of(size), on_new_leaves(self.backbone) as weights:
            graph = Graph(function, function.tensors(row), weights, pool.handle, self._scratch(weights))
        pool.graphs[state, row.kind, size] = function, graph
        return function, graph

    def _checked_state(self, row: Row) -> State:
        """The model's present state, once it is shown that rows of this kind can be replayed in it."""
        state = self._known_state()
        if not state or (state, row.kind) not in self.verdicts:
            self._require_captures_left()
            self.captures += 1
            why, state = self._why_not_replayable(row), self._known_state() or State(self.backbone)
            self.states[state] = [weight for weight in self.backbone.parameters() if weight.requires_grad]
            self.verdicts[state, row.kind] = why
        if why := self.verdicts[state, row.kind]:
            raise Unsupported(why)
        return state

    def _known_state(self) -> State | None:
        return next((state for state in reversed(self.states) if state.holds()), None)

    def _why_not_replayable(self, row: Row) -> str | None:
        if any(map(foreign_hooks, self.backbone.children())):
            return "a module has a hook, which a replay would not call"
        function = Pass(self.forward, list(row.per_token), row.constants, SMALLEST_BUCKET, 4, SMALLEST_BUCKET)
        function.shared = SharedKeys(SMALLEST_BUCKET, SMALLEST_BUCKET) if row.paths else None
        inputs = function.tensors(row.cut(SMALLEST_BUCKET))
        try:
            with self.batch_of(bucket(row.tokens)):
                require_replayable(self.backbone, function, inputs, self._scratch)
        except Unsupported as error:
            return str(error)
        return None

    def _require_captures_left(self) -> None:
        if self.captures >= MOST_CAPTURES:
            raise Unsupported(f"{MOST_CAPTURES} graphs have been captured; does the model change at every step?")

    def _scratch(self, weights: list[Tensor]) -> Tensor:
        """Room for the gradients, which all graphs share."""
        size = sum(weight.numel() for weight in weights) if torch.is_grad_enabled() else 0
        if size > len(self.scratch):
            self.scratch = weights[0].new_empty(size, dtype=torch.float32)
        return self.scratch
