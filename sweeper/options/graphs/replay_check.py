"""Showing that a CUDA graph of a model computes what the model does. A replay runs none of its Python."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from sweeper.errors import Unsupported
from sweeper.kernels import noise
from sweeper.kernels.buffers import values_kept
from sweeper.kernels.checks import distance
from sweeper.kernels.generators import Generators
from sweeper.kernels.graph import Function, Graph, gradients
from sweeper.models.state import State
from sweeper.models.traversal import on_new_leaves

# Both run the same kernels, of which some sum in no fixed order. Other dropout masks move a gradient by about 0.3.
TOLERANCE = 0.05


def require_replayable(
    model: nn.Module, function: Function, inputs: Sequence[Tensor], scratch_for: Callable[[list[Tensor]], Tensor]
) -> None:
    """Compare an eager pass with a replay, under the same seed. Leaves the generators and the buffers as they were."""
    with values_kept(model.buffers()):
        with on_new_leaves(model) as weights:
            expected = _eager_outcome(model, function, inputs, weights)
        # Whatever still holds an eager pass, as a debugger does, ties its leaves to a stream that no capture may use.
        with on_new_leaves(model) as weights:
            graph = Graph(function, inputs, weights, torch.cuda.graph_pool_handle(), scratch_for(weights))
            found = _outcome(lambda tensors: graph(tensors, weights), inputs, weights)
    for what, own, true in zip(("output", "gradient"), found, expected, strict=False):
        error = float(distance(own, true))
        if true.isfinite().all() and not error <= TOLERANCE:  # fp16 may overflow in both
            raise Unsupported(f"a replayed graph's {what} is off by {error:.2g}")


def _eager_outcome(
    model: nn.Module, function: Function, inputs: Sequence[Tensor], weights: Sequence[Tensor]
) -> list[Tensor]:
    _outcome(function, inputs, weights)  # compiles kernels, and lets the model set up whatever it does lazily
    state = State(model)
    generators = Generators(inputs[0].device).of_others
    with _refusing_to_synchronise():
        outcome = _outcome(function, inputs, weights)
    if Generators(inputs[0].device).of_others != generators:
        raise Unsupported("the model draws random numbers on the host, which a graph would draw only once")
    if not state.holds():
        raise Unsupported("the model changes its own attributes as it runs, which a graph would do only once")
    return outcome


def _outcome(function: Function, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    """All outputs as one vector, and all gradients as another."""
    with torch.random.fork_rng([torch.cuda.current_device()]):
        host_state = torch.get_rng_state()
        groups: list[Sequence[Tensor | None]] = [outputs := function(inputs)]
        if any(each.requires_grad for each in outputs):
            upstreams = [noise.normal("upstream", each.shape, 1.0, each.device).to(each.dtype) for each in outputs]
            groups.append(gradients(outputs, upstreams, [*inputs, *weights]))
        if not torch.equal(torch.get_rng_state(), host_state):
            raise Unsupported("the model draws random numbers on the host, which a graph would draw only once")
    return [torch.cat([_sample(each) for each in group if each is not None]) for group in groups]


def _sample(tensor: Tensor) -> Tensor:
    """Some thousands of its elements, since whole gradients of a full model would not fit three times."""
    return tensor.detach().flatten()[:: tensor.numel() // 4096 | 1].to(torch.float32, copy=True)


@contextmanager
def _refusing_to_synchronise() -> Iterator[None]:
    """Find what waits for the GPU before a capture does: torch cannot recover from a capture that fails on it."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        raise Unsupported("the model waits for the GPU as it runs, which a graph cannot") from error
    finally:
        torch.cuda.set_sync_debug_mode(before)
