"""A double backward pass through calls that a shadow has taken. Its kernels and graphs have no second derivative.

Each such call is run again on the user's model. The gradient that reaches its outputs goes to the new ones instead.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from sweeper.errors import BadInput
from sweeper.kernels.buffers import values_kept
from sweeper.kernels.generators import Generators
from sweeper.libraries import module_of
from sweeper.models.recomputation import present_modes
from sweeper.shadow import install
from sweeper.shadow.calls import tensors_in
from sweeper.shadow.sharding import is_sharded

KEY = "sweeper"  # in the metadata of an output's node
NO_RERUN = (
    "The script now takes a double backward pass, which its first steps did not, and the options have no second "
    "derivative. The call cannot be run again, since the model is sharded or the pass needs a value from inside it. "
    "Run the script without sweeper, or make its second step take one too."
)

Edge = tuple[Any, int]  # a node of autograd's graph, and the number of one of its inputs
TakeBackward = Callable[[Sequence[Any], Sequence[Any]], Any]  # of roots and their gradients


@dataclass(eq=False)
class _Call:
    again: Callable[[], Any] | None  # its outputs on the user's model; None if it cannot be run again
    numbers: range  # the sequence numbers of its nodes

    def has(self, edge: Edge) -> bool:
        return edge[0]._sequence_nr() in self.numbers


class Reruns:
    """The calls of the present step. Each is held by its outputs' nodes alone, and so goes with its graph."""

    def __init__(self, model: nn.Module) -> None:
        self._is_sharded = is_sharded(model)  # then a call by one rank would wait for the others
        self._model = model
        self._calls: WeakSet[_Call] = WeakSet()

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def recording(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Answer this call of the model with its shadow's `forward`."""
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        again = as_written(self._model, args, kwargs)
        first = torch._C._autograd._get_sequence_nr()
        outputs = forward(*args, **kwargs)
        call = _Call(None if self._is_sharded else again, range(first, torch._C._autograd._get_sequence_nr()))
        for index, (_, output) in enumerate(tensors_in(outputs, "")):
            node: Any = output.grad_fn
            if node and call.has((node, output.output_nr)):
                node.metadata.setdefault(KEY, {})[output.output_nr] = call, index
        self._calls.add(call)
        return outputs

    def end_step(self) -> None:
        """Let go of the inputs, since a script that adds up its losses keeps their graphs."""
        for call in self._calls:
            call.again = None
        self._calls.clear()


class DoubleBackward:
    def __init__(self, roots: Sequence[Any], targets: Sequence[Any]) -> None:
        """The pass asks for the gradients of `targets`, or without any, of all leaves."""
        starts = list(map(_edge_of, roots))
        edges = _reached(starts)
        self.outputs: dict[_Call, dict[Edge, int]] = {}  # of each call to run again, with their places among its own
        calls = set()
        for node, number in edges:
            call, index = node.metadata.get(KEY, {}).get(number, (None, 0))
            if call:
                calls.add(call)
            if call and call.again:
                self.outputs.setdefault(call, {})[node, number] = index
        inside = {edge for edge in edges if any(call.has(edge) for call in calls)}
        wanted = set(map(_edge_of, targets))
        exits = []  # from the calls to their inputs
        for call, own in self.outputs.items():
            below = _reached((edge for node, _ in own for edge in node.next_functions), call.has)
            exits += [edge for edge in below if not call.has(edge)]
            if any(map(call.has, below & wanted)):  # a call that is run again has no such tensor
                self.outputs = {}

        barriers = self._barriers
        exposed = _reached([*starts, *exits], lambda edge: edge not in barriers) - barriers
        if any(_lacks_second_derivative(node) for node, _ in exposed & inside):
            raise BadInput(NO_RERUN)
        self._skipped = {node for node, _ in inside if _lacks_second_derivative(node)}

    def take(self, backward: TakeBackward, roots: Sequence[Any], upstreams: Sequence[Any]) -> Any:
        roots = list(roots)
        upstreams = list(upstreams)
        with self._cut():
            for call in sorted(self.outputs, key=lambda each: -each.numbers.start):  # a later may read an earlier
                assert call.again
                ends = [GradientEdge(*edge) for edge in self.outputs[call]]
                found = torch.autograd.grad(roots, ends, upstreams, create_graph=True, allow_unused=True)
                again = [output for _, output in tensors_in(call.again(), "")]
                for index, gradient in zip(self.outputs[call].values(), found, strict=True):
                    if gradient is not None:
                        roots.append(again[index])
                        upstreams.append(gradient)
            return backward(tuple(roots), tuple(upstreams))

    @property
    def _barriers(self) -> set[Edge]:
        return {edge for own in self.outputs.values() for edge in own}

    @contextmanager
    def _cut(self) -> Iterator[None]:
        """No gradient enters the calls. torch's own nodes then do nothing, but those in Python would be given zeros."""
        with ExitStack() as stack:
            for node, number in self._barriers:
                stack.enter_context(node.register_prehook(partial(_without, number)))
            for node in self._skipped:
                skip = partial(_no_gradients, node)
                stack.enter_context(patch.dict(vars(node), apply=skip, apply_boxed=skip))
            yield


def as_written(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
    """Returns a function that makes this call as if now, and leaves the generators and the buffers as they were."""
    device = install.device_of(model)
    before = Generators(device)
    modes = present_modes(device)

    def again() -> Any:
        with before.replayed(), modes(), values_kept(model.buffers()):
            return model.forward(*args, **kwargs)

    return again


def _without(number: int, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    return *gradients[:number], None, *gradients[number + 1 :]


def _no_gradients(node: Any, *_: Any) -> tuple[None, ...]:
    return (None,) * len(node.needs_input_grad)


def _reached(starts: Iterable[Edge], passes: Callable[[Edge], bool] = lambda _: True) -> set[Edge]:
    found = set()
    waiting = list(starts)
    while waiting:
        edge = waiting.pop()
        if edge[0] is not None and edge not in found:
            found.add(edge)
            if passes(edge):
                waiting += edge[0].next_functions
    return found


def _edge_of(value: Tensor | GradientEdge) -> Edge:
    edge = get_gradient_edge(value) if isinstance(value, Tensor) else value
    return edge.node, edge.output_nr


def _lacks_second_derivative(node: Any) -> bool:
    function = getattr(node, "_forward_cls", None)
    return bool(function) and module_of(function).startswith(("sweeper.", "torch._functorch", "liger_kernel"))
