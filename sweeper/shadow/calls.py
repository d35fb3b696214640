"""One call of the user's model as a trial: its real inputs, shortened, and a seeded gradient for each output."""

import inspect
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from sweeper.batching.layout import Layout, NotUnderstood
from sweeper.batching.shortening import short_inputs
from sweeper.batching.unpadding import Packing, is_per_token
from sweeper.cell.sketch import sketch
from sweeper.kernels import noise
from sweeper.shadow.observing import Backward, Outputs, Subject

MOST_TOKENS, FEWEST_TOKENS = 256, 32  # in a row of the trial

Signature = tuple[object, ...]


def by_name(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's inputs as keywords."""
    if not args:
        return kwargs
    parameters = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    if len(args) > len(names):
        raise NotUnderstood("the model is given positional inputs that have no names")
    return dict(zip(names, args, strict=False)) | kwargs


def signature(inputs: Mapping[str, Any], packs: bool) -> Signature:
    """What may decide which code a call runs. Calls with the same signature are checked once."""
    parts: list[object] = [torch.is_grad_enabled()]
    for key, value in sorted(inputs.items()):
        if isinstance(value, Tensor):
            parts.append((key, value.ndim, value.requires_grad))
            if packs and value.ndim == 2 and "mask" in key:
                parts.append((len(value) > 1, bool(value.all())))
        elif value is not None:
            parts.append((key, value if isinstance(value, bool | str) else type(value)))
    return tuple(parts)


@dataclass
class CallTrial:
    inputs: dict[str, Any]
    packing: Packing
    most_tokens: int = MOST_TOKENS

    def run(self, subject: Subject, backward: Backward) -> Outputs:
        device = subject.applied.device
        inputs = {key: _private(value, device) for key, value in short_inputs(self.inputs, self.most_tokens).items()}
        with subject.unpadding.handling(self.packing if subject.is_twin else Packing.none, watches=True):
            result = subject.root.forward(**inputs)
        layout = subject.unpadding.layout

        outputs = Outputs({})
        total = torch.zeros((), device=device)
        for name, tensor in tensors_in(result, "its output"):
            real = _without_padding(tensor, layout)
            outputs.real[name] = sketch(name, real.detach().float())
            outputs.whole[name] = outputs.real[name] if real is tensor else sketch(name, tensor.detach().float())
            if real.requires_grad:
                upstream = noise.normal(name, real.shape, 1 / math.sqrt(real.numel()), real.device)
                total = total + (real * upstream).sum().to(device)
        if not outputs.real:
            raise NotUnderstood("the model returns no tensor")
        backward(total)
        for key, value in inputs.items():
            if isinstance(value, Tensor) and value.grad is not None:
                outputs.input_gradients[f"its input {key}"] = value.grad
        return outputs

    def smaller(self) -> "CallTrial | None":
        return replace(self, most_tokens=FEWEST_TOKENS) if self.most_tokens > FEWEST_TOKENS else None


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


def _private(value: Any, device: torch.device) -> Any:
    """An input that the trial may write to, in fp32, and cut off from the graph that made it."""
    if isinstance(value, Tensor):
        dtype = torch.float32 if value.is_floating_point() else None
        return value.detach().to(device, dtype, copy=True).requires_grad_(value.requires_grad)
    if type(value) in (list, tuple):
        return type(value)(_private(each, device) for each in value)
    if type(value) is dict:
        return {key: _private(each, device) for key, each in value.items()}
    return value


def _without_padding(tensor: Tensor, layout: Layout | None) -> Tensor:
    if not (layout and layout.has_padding and is_per_token(tensor, layout)):
        return tensor
    rows = tensor.flatten(0, 1) if tensor.shape[:2] == layout.shape else tensor
    return rows[torch.from_numpy(layout.tokens).to(tensor.device)]
