"""Full micro-batches under someone else's step: the base model computes several of the trainer's batches at once.

The first batch's call computes them all, and each later call is handed its rows. Their gradients wait, and pass through
the base model in the last batch's backward pass. The head and the loss still see one batch at a time.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers.utils import ModelOutput

from sweeper.batching.layout import NotUnderstood
from sweeper.batching.unpadding import UNUSED_KEYS
from sweeper.kernels.host_values import is_known, on_host, sent
from sweeper.models.state import State
from sweeper.options.base import Change, Option

Inputs = Mapping[str, Any]
AsThen = Callable[[], AbstractContextManager[None]]  # a block in which the model is as it was at an earlier call
MOST_STATES = 8  # of the model, that are remembered; a preference trainer's has two


class Merging(Option):
    """Wraps the base model. It acts only inside `among`."""

    def __init__(self) -> None:
        self.refusal: str | None = None  # why a call could not be merged. No later one is.
        self._batches: Sequence[Inputs] = ()
        self._index = 0
        self._place = 0  # of the present call in its micro-batch
        self._passes: dict[int, _Pass] = {}  # by their call's place in a micro-batch
        self._states: list[State] = []

    def install(self, target: Any, change: Change) -> None:
        base = target.model.base_model
        self._parts = nn.ModuleList(base.children())  # the base model itself may note things, such as RoPE's offsets
        base.forward = update_wrapper(partial(self._forward, base.forward), base.forward, updated=())

    @contextmanager
    def among(self, batches: Sequence[Inputs], index: int, place: int, as_now: AsThen = nullcontext) -> Iterator[None]:
        """The block of one call of the model, the one at this place in the micro-batch `batches[index]`."""
        self._batches = batches
        self._index = index
        self._place = place
        try:
            yield
        finally:
            self._batches = ()
        if not index and place in self._passes:  # only now, since transformers fills some things in on first use
            self._passes[place].call.state = self._state()
            self._passes[place].as_then = as_now

    def deliver(self, place: int) -> None:
        """Call after the last batch's call at this place. If that was not merged, backpropagate the earlier ones."""
        if place in self._passes:
            self._passes[place].deliver()

    def finish(self) -> bool:
        """Call after the last batch's backward pass. Returns whether all gradients have reached the weights."""
        passes = self._passes
        self._passes = {}
        return not any(each.waiting for each in passes.values())

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        batches, self._batches = self._batches, ()  # a second call of the base model goes alone
        if len(batches) < 2 or len(args) > 1 or self.refusal:
            return forward(*args, **kwargs)
        inputs = dict(zip(["input_ids"], args, strict=False)) | kwargs
        try:
            call = _Call.of(inputs, batches[self._index])
            if not self._index:
                merged = _Merged([{name: batch.get(key) for name, key in call.keys.items()} for batch in batches])
                self._passes[self._place] = _Pass(call, merged, forward(**inputs | merged.inputs))
            else:
                call.state = self._state()
        except NotUnderstood as why:
            self.refusal = str(why)
            return forward(*args, **kwargs)
        found = self._passes.get(self._place)
        if not found or found.call != call:
            return forward(*args, **kwargs)
        return found.outputs_of(self._index)

    def _state(self) -> State:
        known = next((state for state in self._states if state.holds()), None)
        if not known:
            known = State(self._parts)
            self._states = [known, *self._states[: MOST_STATES - 1]]
        return known


def without_features(outputs: Any) -> Any:
    """A model's outputs, less those of its other towers. They cannot be divided, and no library's step reads them."""
    if not isinstance(outputs, ModelOutput):
        return outputs
    kept = {name: value for name, value in outputs.items() if not name.startswith(("image_", "video_", "audio_"))}
    return outputs if len(kept) == len(outputs) else type(outputs)(**kept)


@dataclass
class _Call:
    """All that decides what a call of the base model computes, but for the batch that its tensors come from."""

    keys: dict[str, str]  # for each tensor: its key in the batch
    constants: dict[str, Any]
    with_gradients: bool
    state: State | None = None

    @classmethod
    def of(cls, inputs: Inputs, batch: Inputs) -> "_Call":
        call = cls({}, {}, torch.is_grad_enabled())
        for name in inputs.keys() - UNUSED_KEYS:
            value = inputs[name]
            key = next((key for key in batch if batch[key] is value), None)
            if not key and _are_equal(batch.get(name), value):  # a trainer may join its rows itself
                key = name
            if isinstance(value, bool | int | float | str | None):
                call.constants[name] = value
            elif key and isinstance(value, Tensor) and value.ndim and not value.requires_grad:
                call.keys[name] = key
            else:
                raise NotUnderstood(f"the model's input `{name}` is not one of the batch's own tensors")
        if not call.keys.keys() >= {"input_ids", "attention_mask"}:
            raise NotUnderstood("the model is not given token ids with a mask")
        return call


def _are_equal(first: object, second: object) -> bool:
    are_alike = isinstance(first, Tensor) and isinstance(second, Tensor) and first.device == second.device
    return are_alike and torch.equal(first, second)  # type: ignore[arg-type]


class _Merged:
    """Several batches as one. Tensors with a value for each token are padded on the right, and all are joined."""

    def __init__(self, batches: list[dict[str, Any]]) -> None:
        if not all(isinstance(value, Tensor) for batch in batches for value in batch.values()):
            raise NotUnderstood("the step's batches hold different tensors")
        self.shapes = [batch["input_ids"].shape for batch in batches]
        self.shape = sum(rows for rows, _ in self.shapes), max(width for _, width in self.shapes)
        self.inputs = {name: self._joined([batch[name] for batch in batches]) for name in batches[0]}

    def slicer(self, output: Tensor, index: int) -> Callable[[Tensor], Tensor]:
        """The function that takes one batch's part of an output like this, or of its gradient."""
        rows, width = self.shapes[index]
        first = sum(rows for rows, _ in self.shapes[:index])
        if output.shape[:2] == self.shape:
            return lambda whole: whole[first : first + rows, :width]
        if output.shape[:1] == (self.shape[0] * self.shape[1],):  # as router logits are
            return lambda whole: whole.unflatten(0, self.shape)[first : first + rows, :width].flatten(0, 1)
        if output.shape[:1] == self.shape[:1]:
            return lambda whole: whole[first : first + rows]
        raise NotUnderstood(f"the model has an output of shape {tuple(output.shape)}, which is no sum of batches")

    def _joined(self, tensors: list[Tensor]) -> Tensor:
        if all(map(is_known, tensors)):
            return sent(self._joined(list(map(on_host, tensors))), tensors[0].device)
        if all(tensor.shape[:2] == shape for tensor, shape in zip(tensors, self.shapes, strict=True)):
            tensors = [F.pad(each, (0, 0) * (each.ndim - 2) + (0, self.shape[1] - each.shape[1])) for each in tensors]
        if len({tensor.shape[1:] for tensor in tensors}) > 1:
            raise NotUnderstood("the step's batches have tensors of other shapes")
        return torch.cat(tensors)


class _Pass:
    """One forward pass over merged batches, and the gradients that wait for its backward pass."""

    def __init__(self, call: _Call, merged: _Merged, outputs: Any) -> None:
        self.call = call
        self.outputs, self.structure = tree_flatten(without_features(outputs))
        if not all(isinstance(each, Tensor) for each in self.outputs):
            raise NotUnderstood("the model returns more than tensors")
        self.slicers = [[merged.slicer(each, index) for each in self.outputs] for index in range(len(merged.shapes))]
        self.waiting: list[tuple[int, int, Tensor]] = []  # a batch, an output, and the gradient of that part
        self.as_then: AsThen = nullcontext

    def deliver(self) -> None:
        """Take the backward pass of the waiting gradients, unless the last batch has been handed its rows."""
        if not (self.outputs and self.waiting):
            return
        with torch.enable_grad():
            parts = [self.slicers[index][place](self.outputs[place]) for index, place, _ in self.waiting]
        with self.as_then(), torch.autocast(parts[0].device.type, enabled=False):
            torch.autograd.backward(parts, [gradient for _, _, gradient in self.waiting])
        self.outputs = []
        self.waiting = []

    def outputs_of(self, index: int) -> Any:
        outputs = self.outputs
        is_last = index == len(self.slicers) - 1
        if is_last and self.waiting:
            outputs = _WithEarlierGradients.apply(self, *outputs)
        parts = []
        for place, (output, slicer) in enumerate(zip(outputs, self.slicers[index], strict=True)):
            if output.requires_grad and not is_last:
                leaf = slicer(output.detach()).requires_grad_()
                leaf.register_post_accumulate_grad_hook(partial(self._keep, index, place))
                parts.append(leaf.clone())
            else:
                parts.append(slicer(output).contiguous())
        if is_last:
            self.outputs = []
        return tree_unflatten(parts, self.structure)

    def _keep(self, index: int, place: int, leaf: Tensor) -> None:
        assert leaf.grad is not None
        self.waiting.append((index, place, leaf.grad))
        leaf.grad = None


class _WithEarlierGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, merged_pass: _Pass, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.merged_pass = merged_pass
        ctx.forms = [(each.shape, each.dtype) for each in outputs]
        ctx.set_materialize_grads(False)
        passed = tuple(each.detach() for each in outputs)
        ctx.mark_non_differentiable(*(new for new, own in zip(passed, outputs, strict=True) if not own.requires_grad))
        return passed

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        merged_pass = ctx.merged_pass
        totals = list(upstreams)
        waiting = merged_pass.waiting
        merged_pass.waiting = []
        for place in {place for _, place, _ in waiting}:
            with torch.enable_grad():  # the transpose of taking the parts
                shape, dtype = ctx.forms[place]
                whole = waiting[0][2].new_empty(shape, dtype=dtype).requires_grad_()
                pairs = [(merged_pass.slicers[i][place](whole), gradient) for i, at, gradient in waiting if at == place]
            (earlier,) = torch.autograd.grad([part for part, _ in pairs], whole, [gradient for _, gradient in pairs])
            own = totals[place]
            totals[place] = earlier if own is None else earlier.add_(own)
        return None, *totals
