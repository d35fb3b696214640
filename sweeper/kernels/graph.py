"""A function's forward and backward pass as two CUDA graphs, which autograd sees as one operation."""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch._utils import _unflatten_dense_tensors

from sweeper.kernels.allocator import empty_cache, is_short_of_memory
from sweeper.kernels.buffers import values_kept

Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class Graph:
    """Graphs may share a memory pool, as long as none replays while another of them is `pending`."""

    def __init__(
        self,
        function: Function,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        pool: Any,
        scratch: Tensor,
        buffers: Iterable[Tensor] = (),
        fits_pool: bool = False,
    ) -> None:
        """Capture `function(inputs)`, which reads the leaves `weights`. `scratch` has room for their gradients.

        `buffers` are those that the function may write, as a batch norm does. `fits_pool` says that a larger graph has
        made the pool's blocks. Then the cache is not emptied, for which the host would wait for all earlier steps.
        """
        if not fits_pool or is_short_of_memory():
            empty_cache()  # which the allocator cannot do during a capture
        self._buffers = list(buffers)
        self._inputs = [each.detach().clone().requires_grad_(each.requires_grad) for each in inputs]
        self._forward = torch.cuda.CUDAGraph()
        self._backward = torch.cuda.CUDAGraph()
        self._call: Callable[[], Any] = _nothing  # the autograd node of the latest replay, until its backward pass
        with _capturing(self._forward, pool):
            outputs = function(self._inputs)
        self._outputs = [each.detach() for each in outputs]
        self._upstreams = [torch.empty_like(each) if each.requires_grad else None for each in outputs]
        if any(each.requires_grad for each in outputs):
            with _capturing(self._backward, pool):
                self._capture_backward(outputs, weights, scratch)

    @property
    def pending(self) -> bool:
        """Whether the pool holds activations that a backward pass may still ask for."""
        return self._call() is not None

    def __call__(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """`weights` share their storage with those that were captured, and get the gradients."""
        return _Replay.apply(self, *inputs, *weights)

    def _recompute(self, random_state: Tensor) -> None:
        """The backward pass overwrites the activations, so a retained graph needs its forward pass again."""
        torch.cuda.set_rng_state(random_state)
        with values_kept(self._buffers):
            self._forward.replay()

    def _capture_backward(self, outputs: Sequence[Tensor], weights: Sequence[Tensor], scratch: Tensor) -> None:
        torch.rand((), device=outputs[0].device)  # torch hands the generator's state only to a graph that advances it
        found = gradients(outputs, self._upstreams, [*self._inputs, *weights])
        self._to_inputs, to_weights = found[: len(self._inputs)], found[len(self._inputs) :]
        self._used = [each is not None for each in to_weights]
        parts = [each for each in to_weights if each is not None]
        self._to_weights = scratch[: sum(each.numel() for each in parts)]
        self._shapes = [weight.detach() for weight in compress(weights, self._used)]
        if parts:
            torch.cat([each.flatten() for each in parts], out=self._to_weights)


def gradients(outputs: Sequence[Tensor], upstreams: Sequence[Any], tensors: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradient of each of `tensors`, or None. On this thread, since a capture covers no other."""
    roots, given = zip(*(pair for pair in zip(outputs, upstreams, strict=True) if pair[0].requires_grad), strict=True)
    with torch.autograd.set_multithreading_enabled(False), torch.autocast("cuda", enabled=False):
        found = iter(torch.autograd.grad(roots, [t for t in tensors if t.requires_grad], given, allow_unused=True))
    return [next(found) if tensor.requires_grad else None for tensor in tensors]


class _Replay(torch.autograd.Function):
    """Hands out copies only, since the next replay overwrites the graph's own tensors."""

    @staticmethod
    def forward(ctx: Any, graph: Graph, *tensors: Tensor) -> tuple[Tensor, ...]:
        for static, given in zip(graph._inputs, tensors, strict=False):
            static.copy_(given)
        ctx.graph, ctx.random_state, graph._call = graph, torch.cuda.get_rng_state(), weakref.ref(ctx)
        graph._forward.replay()
        outputs = tuple(each.clone() for each in graph._outputs)
        ctx.mark_non_differentiable(*(each for each, to in zip(outputs, graph._upstreams, strict=True) if to is None))
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        graph = ctx.graph
        if graph._call() is not ctx:
            raise RuntimeError("Trying to backward through the graph a second time, without retain_graph=True.")
        for static, given in zip(graph._upstreams, upstreams, strict=True):
            if static is not None:
                static.copy_(given)
        random_state = torch.cuda.get_rng_state()
        torch.cuda.set_rng_state(ctx.random_state)  # so that recomputed layers draw the forward pass's dropout masks
        graph._backward.replay()
        parts = iter(_unflatten_dense_tensors(graph._to_weights.clone(), graph._shapes))
        to_weights = [next(parts) if used else None for used in graph._used]
        to_inputs = [None if each is None else each.clone() for each in graph._to_inputs]
        if torch._C._autograd._get_current_graph_task_keep_graph():
            graph._recompute(ctx.random_state)
        else:
            graph._call = _nothing
        torch.cuda.set_rng_state(random_state)
        return None, *to_inputs, *to_weights


def _nothing() -> None:
    return None


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """Always the same one, since a pool's blocks serve only the stream that they were made on."""
    return torch.cuda.Stream(device)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """`torch.cuda.graph`, without its wait for the GPU."""
    own = torch.cuda.current_stream()
    stream = _capture_stream(own.device_index)
    stream.wait_stream(own)  # beginning a capture writes the generator's state, which earlier replays read
    collecting = gc.isenabled()
    gc.disable()  # freeing an old graph would invalidate the capture
    torch._C._cuda_clearCublasWorkspaces()  # so that this graph's workspace lies in its own pool, and no other's does
    try:
        with torch.cuda.stream(stream):
            # A data loader's or NCCL's threads may call CUDA meanwhile.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                yield
            finally:
                graph.capture_end()
        own.wait_stream(stream)
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        if collecting:
            gc.enable()
