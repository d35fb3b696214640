"""Replaying any module from CUDA graphs, one for each state of it and each shape of its inputs that comes again."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from sweeper.errors import Unsupported
from sweeper.kernels.graph import Graph
from sweeper.models.traversal import on_new_leaves
from sweeper.options.graphs.replay_check import require_replayable
from sweeper.options.graphs.replaying import Replaying

MOST_KINDS = 8  # of calls; each graph holds its own inputs and outputs
MOST_POOLS = 4  # one for each call whose backward pass is still to come
MOST_NOTED = 1000  # kinds that have come once
CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device)


@dataclass
class _Pass:
    """The module as a function of its input tensors, for calls of one kind."""

    forward: Callable[..., Any]
    inputs: list[Any]  # the constants, and `Tensor` in the place of each tensor
    structure: TreeSpec
    outputs: list[Any] | None = None  # in the same form
    output_structure: Any = None

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        args, kwargs = tree_unflatten(_filled(self.inputs, tensors), self.structure)
        versions = [each._version for each in tensors]
        # A cached cast of a weight would be computed outside the graph, once.
        with torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False):
            leaves, self.output_structure = tree_flatten(self.forward(*args, **kwargs))
        if versions != [each._version for each in tensors]:
            raise Unsupported("the model writes to its inputs, which a replay would do to a copy")
        self.outputs = _outline(leaves, "an output")
        return [each for each in leaves if isinstance(each, Tensor)]

    def result(self, tensors: Sequence[Tensor]) -> Any:
        assert self.outputs is not None
        return tree_unflatten(_filled(self.outputs, tensors), self.output_structure)


class ModuleReplayer(Replaying):
    """A call that cannot be replayed runs eagerly, and `causes` says why."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.whole_replays = 0  # without a check or a capture, in which the module's Python runs
        self._seen: Counter[tuple[Any, ...]] = Counter()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        captures = self.captures
        try:
            replay = self._replay_of(args, kwargs)
        except Unsupported as error:
            self.causes.add(str(error))
            replay = None
        if not replay:
            return self.forward(*args, **kwargs)
        self.whole_replays += self.captures == captures
        return replay()

    def _replay_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
        if torch._C._autograd._top_saved_tensors_default_hooks(True):
            raise Unsupported("activations are offloaded or recomputed outside the model")
        leaves, structure = tree_flatten((args, kwargs))
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        function = _Pass(self.forward, _outline(leaves, "an input"), structure)
        autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        modes = autocast, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        forms = ((each.shape, each.stride(), each.dtype, each.requires_grad) for each in tensors)
        kind = (*forms, *function.inputs, str(structure), *modes)
        if not (tensors and self._is_recurring(kind)):
            return None
        state = self._checked_state(kind, partial(self._require_replayable, function, tensors))
        if len(self.pools) == MOST_POOLS and not any(pool.free for pool in self.pools):
            return None
        pool = self._free_pool()
        if (state, kind) not in pool.graphs:
            self._count_capture()
            with on_new_leaves(self.module) as weights:
                graph = Graph(function, tensors, weights, pool.handle, self._scratch(weights), self.module.buffers())
            pool.graphs[state, kind] = function, graph
        function, graph = pool.graphs[state, kind]
        self.replays += 1
        return lambda: function.result(graph(tensors, self.states[state] if torch.is_grad_enabled() else []))

    def _require_replayable(self, function: _Pass, tensors: list[Tensor]) -> None:
        """Check a replay on the real shapes, so that all tuning and compiling is done before the capture."""
        copies = [each.detach().clone().requires_grad_(each.requires_grad) for each in tensors]
        with _timing_convolutions():
            require_replayable(self.module, function, copies, self._scratch)

    def _is_recurring(self, kind: tuple[Any, ...]) -> bool:
        """Whether it is the first kind of call, or one of the first few that have come again."""
        if len(self._seen) > MOST_NOTED:
            self._seen = Counter({each: count for each, count in self._seen.items() if count > 1})
        recurring = sum(count > 1 for count in self._seen.values())
        if self._seen[kind] < 2 and recurring < MOST_KINDS:
            self._seen[kind] += 1 if self._seen else 2
        return self._seen[kind] > 1


@contextmanager
def _timing_convolutions() -> Iterator[None]:
    """Let cuDNN time its algorithms, which pays for shapes that come again. It keeps its choices after the block."""
    cudnn: Any = torch.backends.cudnn
    before = cudnn.benchmark
    cudnn.benchmark = before or not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled())
    try:
        yield
    finally:
        cudnn.benchmark = before


def _outline(leaves: list[Any], what: str) -> list[Any]:
    for leaf in leaves:
        if not (leaf.is_cuda and type(leaf) is Tensor if isinstance(leaf, Tensor) else isinstance(leaf, CONSTANTS)):
            raise Unsupported(f"{what} is neither a constant nor a plain tensor on the GPU")
    return [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def _filled(outline: list[Any], tensors: Sequence[Tensor]) -> list[Any]:
    waiting = iter(tensors)
    return [next(waiting) if each is Tensor else each for each in outline]
