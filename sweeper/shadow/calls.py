"""One call of the user's model as a trial: its real inputs, shortened, and a seeded gradient for each output."""

import inspect
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from copy import copy
from dataclasses import dataclass, is_dataclass, replace
from enum import Enum
from functools import partial
from numbers import Number
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from sweeper.batching.layout import Layout, NotUnderstood, is_per_token
from sweeper.batching.merging import without_features
from sweeper.batching.shortening import short_inputs
from sweeper.batching.unpadding import Packing, layout_of
from sweeper.cell.sketch import sketch
from sweeper.kernels import noise
from sweeper.kernels.host_values import on_host
from sweeper.records import IGNORED
from sweeper.shadow import install
from sweeper.shadow.observing import Backward, Outputs, Subject
from sweeper.workloads.applied import AppliedSetup

MOST_TOKENS, FEWEST_TOKENS = 256, 32  # in a row of the trial
CONSTANTS = (type(None), Number, np.generic, str, bytes, range, slice, Enum, torch.dtype, torch.device)
CODE = (type, FunctionType, MethodType, BuiltinFunctionType, partial)
MORE_PADDING = 3
DEEPEST = 6  # of the objects inside an input

Signature = tuple[object, ...]


def by_name(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's inputs as keywords. If some have no names, all positional ones go by their places: "0", "1"."""
    if not args:
        return kwargs
    parameters = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    if len(args) > len(names):
        if install.reads_tokens(install.unwrapped(model)):  # its mask and its labels must be known
            raise NotUnderstood("the model is given positional inputs that have no names")
        names = list(map(str, range(len(args))))
    return dict(zip(names, args, strict=False)) | kwargs


def _call(forward: Callable[..., Any], inputs: Mapping[str, Any]) -> Any:
    """The inverse of `by_name`."""
    args = [value for name, value in inputs.items() if name.isdigit()]
    return forward(*args, **{name: value for name, value in inputs.items() if not name.isdigit()})


def signature(inputs: Mapping[str, Any], packs: bool) -> Signature:
    """What may decide which code a call runs. Calls with the same signature are checked once."""
    parts: list[object] = [torch.is_grad_enabled()]
    for key, value in sorted(inputs.items()):
        if isinstance(value, Tensor):
            parts.append((key, value.ndim, value.requires_grad))
            if packs and value.ndim == 2 and "mask" in key:
                parts.append((len(value) > 1, bool(on_host(value).all())))
        elif value is not None:
            parts.append((key, value if isinstance(value, bool | str) else type(value)))
    return tuple(parts)


def pads_with_own_token(model: Any, inputs: Mapping[str, Any]) -> bool:
    """A decoder's classifier finds a row's end by that token, and reads a padded position if the padding is another."""
    ids = inputs.get("input_ids")
    mask = inputs.get("attention_mask")
    pad_id = getattr(model.config.get_text_config(), "pad_token_id", None)
    if pad_id is None or not (hasattr(model, "score") and isinstance(ids, Tensor) and isinstance(mask, Tensor)):
        return True
    return ids.shape == mask.shape and bool(((on_host(ids) == pad_id) | (on_host(mask) != 0)).all())


@dataclass
class CallTrial:
    inputs: dict[str, Any]
    packing: Packing
    fuses_loss: bool = False  # the model's own loss may be fused
    merges: bool = False  # batches may be merged, and so the trial has two
    most_tokens: int = MOST_TOKENS
    is_whole: bool = False  # the inputs are not shortened

    def run(self, subject: Subject, backward: Backward) -> Outputs:
        device = subject.applied.device
        merging = subject.applied.merging
        batches = [self.inputs if self.is_whole else short_inputs(self.inputs, self.most_tokens)]
        if self.merges:
            pad_id = getattr(subject.applied.model.config.get_text_config(), "pad_token_id", None) or 0
            batches.append(_padded(_another(short_inputs(self.inputs, self.most_tokens // 2)), pad_id))
        batches = [_private(batch, device) for batch in batches]
        merges = self.merges and merging and "budget" in subject.groups
        outputs = Outputs({})
        for index, inputs in enumerate(batches):
            with ExitStack() as stack:
                packing = self.packing if subject.is_twin else Packing.none
                stack.enter_context(subject.unpadding.handling(packing, watches=True))
                stack.enter_context(fusing(subject.applied, inputs) if self.fuses_loss else nullcontext())
                stack.enter_context(merging.among(batches, index, 0) if merges else nullcontext())
                result = _call(subject.root.forward, inputs)
            layout = layout_of(inputs) if merges and not merging.refusal else subject.unpadding.layout
            result = without_features(result) if self.merges else result
            if isinstance(inputs.get("logits_to_keep"), int):
                result = _with_all_columns(result, layout)
            backward(_observe(result, "its second output" if index else "its output", layout, outputs, device))
        if merges and not merging.finish():
            raise NotUnderstood("the gradients of merged batches do not reach the weights")
        for key, value in batches[0].items():
            if isinstance(value, Tensor) and value.grad is not None:
                outputs.input_gradients[f"its input {key}"] = value.grad
        return outputs

    def smaller(self) -> "CallTrial | None":
        can_shrink = self.most_tokens > FEWEST_TOKENS and not self.is_whole
        return replace(self, most_tokens=FEWEST_TOKENS) if can_shrink else None


def fusing(applied: AppliedSetup, inputs: Mapping[str, Any]) -> AbstractContextManager[None]:
    """The block of a call, in which the model's own loss is fused if it has one."""
    return applied.own_loss.fusing() if applied.own_loss and inputs.get("labels") is not None else nullcontext()


def _observe(result: Any, name: str, layout: Layout | None, outputs: Outputs, device: torch.device) -> Tensor:
    """Add the result's sketches to `outputs`. Returns a loss that gives each of its tensors a seeded gradient."""
    tensors = dict(tensors_in(result, name))
    if not tensors:
        raise NotUnderstood("the model returns no tensor")
    total = torch.zeros((), device=device)
    for key, tensor in tensors.items():
        real = _without_padding(tensor, layout)
        outputs.real[key] = sketch(key, real.detach().float())
        outputs.whole[key] = outputs.real[key] if real is tensor else sketch(key, tensor.detach().float())
        if real.requires_grad:
            upstream = noise.normal(key, real.shape, 1 / math.sqrt(real.numel()), real.device)
            total = total + (real * upstream).sum().to(device)
    return total


def _with_all_columns(result: Any, layout: Layout | None) -> Any:
    """Put zeros in front of logits that `logits_to_keep` has cut, so that their padded positions are known."""
    logits = result.get("logits") if isinstance(result, Mapping) else None
    if not (layout and isinstance(logits, Tensor) and logits.ndim == 3 and len(logits) == layout.shape[0]):
        return result
    cut = layout.shape[1] - logits.shape[1]
    return {**result, "logits": F.pad(logits, (0, 0, cut, 0))} if cut > 0 else result


def _another(inputs: dict[str, Any]) -> dict[str, Any]:
    """Inputs that are as valid as these, and differ from them: the rows in reverse order, or else other images."""
    tensors = {key: value for key, value in inputs.items() if isinstance(value, Tensor) and value.ndim}
    if len({len(tensor) for tensor in tensors.values()}) == 1:
        return inputs | {key: tensor.flip(0) for key, tensor in tensors.items()}
    return inputs | {key: tensor.flip(0) for key, tensor in tensors.items() if tensor.is_floating_point()}


def _padded(inputs: dict[str, Any], pad_id: int) -> dict[str, Any]:
    """The inputs with more padding on the right. Merging pads batches that had none."""
    rows, width = inputs["attention_mask"].shape
    shapes = {(rows, width)}
    kept = inputs.get("logits_to_keep")
    if isinstance(kept, int) and kept:  # of the last positions, to which the labels may have been cut
        shapes.add((rows, kept))
        inputs = inputs | {"logits_to_keep": kept + MORE_PADDING}
    elif isinstance(kept, Tensor) and kept.dtype is torch.bool:
        inputs = inputs | {"logits_to_keep": F.pad(kept, (0, MORE_PADDING))}
    per_token = {key: value for key, value in inputs.items() if isinstance(value, Tensor) and value.shape in shapes}
    fillers = {"input_ids": pad_id, "labels": IGNORED, "shift_labels": IGNORED}
    return inputs | {key: F.pad(each, (0, MORE_PADDING), value=fillers.get(key, 0)) for key, each in per_token.items()}


def tensors_in(value: object, name: str) -> Iterator[tuple[str, Tensor]]:
    """The tensors in a model's result, each with a name."""
    if isinstance(value, Tensor):
        if value.numel():
            yield name, value
    elif isinstance(value, Mapping):
        for key, each in value.items():
            yield from tensors_in(each, f"{name} `{key}`")
    elif isinstance(value, list | tuple):
        for index, each in enumerate(value):
            yield from tensors_in(each, f"{name}[{index}]")
    elif is_dataclass(value):
        yield from tensors_in(vars(value), name)


def _private(value: Any, device: torch.device, owners: tuple[Any, ...] = ()) -> Any:
    """An input that the trial may write to, in fp32, and cut off from the graph that made it.

    `owners` are the copies of the objects that hold it.
    """
    if isinstance(value, Tensor):
        dtype = torch.float32 if value.is_floating_point() else None
        return value.detach().to(device, dtype, copy=True).requires_grad_(value.requires_grad)
    if isinstance(value, (*CONSTANTS, *CODE)):
        return value
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, weakref.ref) and any(value() is owner for owner in owners):  # as in PyG's graphs
        return value
    inner = partial(_private, device=device, owners=owners)
    if isinstance(value, PackedSequence):  # whose sizes stay on the host
        return value._replace(data=inner(value.data))
    if isinstance(value, list | tuple):
        items = map(inner, value)
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if (
        isinstance(value, nn.Module)
        or len(owners) > DEEPEST
        or not (isinstance(value, dict) or hasattr(value, "__dict__"))
    ):
        raise NotUnderstood(f"it is given a {type(value).__name__}, of which the check can make no copy")
    new = copy(value)
    table = new if isinstance(new, dict) else vars(new)
    for key, each in list(table.items()):
        table[key] = _private(each, device, (*owners, new))
    return new


def _without_padding(tensor: Tensor, layout: Layout | None) -> Tensor:
    if not (layout and layout.has_padding and is_per_token(tensor, layout)):
        return tensor
    rows = tensor.flatten(0, 1) if tensor.shape[:2] == layout.shape else tensor
    return rows[torch.from_numpy(layout.tokens).to(tensor.device)]
