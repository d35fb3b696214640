"""What all replayers keep: the states that a module has been checked in, and the memory pools of its graphs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from sweeper.errors import Unsupported
from sweeper.kernels.graph import Graph
from sweeper.models.state import State
from sweeper.models.traversal import foreign_hooks, trainable_weights

MOST_CAPTURES = 256


@dataclass(eq=False)
class Pool:
    """Graphs that share their memory, and so serve one forward and backward pass at a time."""

    graphs: dict[tuple[Any, ...], tuple[Any, Graph]] = field(default_factory=dict)
    handle: Any = field(default_factory=torch.cuda.graph_pool_handle)
    most_tokens: int = 0  # of a graph with a backward pass

    @property
    def free(self) -> bool:
        return not any(graph.pending for _, graph in self.graphs.values())


class Replaying:
    """Takes the place of a module's forward."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.forward = module.forward
        self.captures = self.replays = 0
        self.causes: set[str] = set()  # of eager passes
        self.release()
        update_wrapper(self, self.forward, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def release(self) -> None:
        self.pools: list[Pool] = []
        self.states: dict[State, list[Tensor]] = {}  # with the weights that train in each
        self.verdicts: dict[tuple[Any, ...], str | None] = {}  # by state and kind of row: why it cannot be replayed
        self.scratch = torch.empty(0)

    def pooled_bytes(self) -> int:
        handles = {tuple(pool.handle) for pool in self.pools}
        segments = (each for each in torch.cuda.memory_snapshot() if tuple(each["segment_pool_id"]) in handles)
        return sum(each["total_size"] - each["allocated_size"] for each in segments)

    def _checked_state(self, kind: tuple[Any, ...], require_replayable: Callable[[], None]) -> State:
        """The module's present state, once it is shown that calls of this kind can be replayed in it."""
        state = self._known_state()
        if not state or (state, kind) not in self.verdicts:
            self._count_capture()
            why = self._why_not(require_replayable)
            state = self._known_state() or State(self.module)
            self.states[state] = trainable_weights(self.module)
            self.verdicts[state, kind] = why
        why = self.verdicts[state, kind]
        if why:
            raise Unsupported(why)
        return state

    def _known_state(self) -> State | None:
        return next((state for state in reversed(self.states) if state.holds()), None)

    def _why_not(self, require_replayable: Callable[[], None]) -> str | None:
        if any(map(foreign_hooks, self.module.children())):
            return "a module has a hook, which a replay would not call"
        try:
            require_replayable()
        except Unsupported as error:
            return str(error)
        return None

    def _free_pool(self) -> Pool:
        pool = next((pool for pool in self.pools if pool.free), None)
        if not pool:
            pool = Pool()
            self.pools.append(pool)
        return pool

    def _count_capture(self) -> None:
        self._require_captures_left()
        self.captures += 1

    def _require_captures_left(self) -> None:
        if self.captures >= MOST_CAPTURES:
            raise Unsupported(f"{MOST_CAPTURES} graphs have been captured; does the model change at every step?")

    def _scratch(self, weights: list[Tensor]) -> Tensor:
        """Room for the gradients, which all graphs share. In their own dtype, autograd need not cast each of them."""
        if not (weights and torch.is_grad_enabled()):
            return self.scratch
        size = sum(weight.numel() for weight in weights)
        dtype = reduce(torch.promote_types, {weight.dtype for weight in weights})
        if size > len(self.scratch) or dtype != self.scratch.dtype:
            self.scratch = weights[0].new_empty(size, dtype=dtype)
        return self.scratch
