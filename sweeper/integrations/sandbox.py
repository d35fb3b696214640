"""Running a step on a user's live model in fp32, without leaving a trace, and comparing two such steps."""

import math
import os
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sweeper.config import Check
from sweeper.kernels.shards import Shard, local
from sweeper.models import quantized
from sweeper.models.edits import Edits, own_objects
from sweeper.models.precise_head import precise_head
from sweeper.models.upcasting import upcast_module
from sweeper.records import Vector
from sweeper.worker.randomness import without_dropout
from sweeper.worker.sketch import sketch

OPENED_STD = 0.002
ONE_TENSOR = 10  # a single tensor may be this many times as far off as the whole gradient


@contextmanager
def restoring(owners: Iterable[Any]) -> Iterator[None]:
    """Afterwards, put back these objects' attributes, and the state of every random generator."""
    edits, python_state, numpy_state = Edits(owners), random.getstate(), np.random.get_state()
    try:
        with edits, torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        edits.revert()
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def in_fp32(models: list[nn.Module], copy_weights: bool = False) -> Iterator[None]:
    """Make the models compute in exact fp32 with dropout off, on substitutes for their parameters.

    Optimizers and DDP hold the real parameters, so neither notices. Frozen weights are upcast on use, and trainable
    ones share their storage, unless they are all zeros or `copy_weights` is set. Run it inside `restoring`.
    """
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, TRITON_F32_DEFAULT="ieee"))
        for switch in (torch.backends.cuda.matmul, torch.backends.cudnn.conv):  # type: ignore[attr-defined]
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
            switch.fp32_precision = "ieee"
        for model in models:
            stack.enter_context(torch.autocast(Shard.of(next(model.parameters())).device.type, enabled=False))
            stack.enter_context(without_dropout(model))
            stack.callback(quantized.compute_in(model, torch.float32))
            trained = {weight: name for name, weight in model.named_parameters() if weight.requires_grad}
            for weight in trained:  # a user's code may hold on to the real ones
                stack.callback(setattr, weight, "grad", weight.grad)
                weight.grad = None
            copies = {weight: _opened(name, weight, copy_weights) for weight, name in trained.items()}
            for module in model.modules():
                _substitute(module, copies)
            stack.enter_context(precise_head(model))
        yield


def _opened(name: str, weight: Tensor, copy: bool) -> nn.Parameter:
    """An fp32 parameter of the same values; but noise for zeros, which would hide every gradient behind them."""
    all_zeros = not (shard := Shard.of(weight)).anywhere()
    values = weight.detach().to(torch.float32, copy=copy or all_zeros)
    if all_zeros:
        local(values).copy_(shard.normal(name, OPENED_STD))
    return nn.Parameter(values)


def _substitute(module: Any, copies: dict[Any, nn.Parameter]) -> None:
    module._parameters.update({name: copies[weight] for name, weight in module._parameters.items() if weight in copies})
    if any(weight is not None and weight.element_size() == 2 for weight in module._parameters.values()):
        upcast_module(module)
    if isinstance(module, PreTrainedModel) and "flash" in str(module.config._attn_implementation):
        module.set_attn_implementation("sdpa" if module._supports_sdpa else "eager")  # flash has no fp32 form
    if "_original_forward" in vars(module):  # accelerate wrapped it in autocast
        module.forward = module._original_forward


def _fp32_copy(buffer: Tensor | None) -> Tensor | None:
    return buffer if buffer is None else buffer.to(torch.float32 if buffer.is_floating_point() else None, copy=True)


@dataclass
class Outcome:
    """A step's loss, and a sketch of each gradient."""

    loss: float
    gradients: dict[str, Vector]

    @classmethod
    def of(cls, step: Callable[[], Any], models: list[Any], seed: int = 0) -> "Outcome":
        """Run `step` on copies of the models' buffers. It returns its loss, and leaves its gradients in the first."""
        with restoring(each for model in models for each in own_objects(model)):
            torch.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            for module in nn.ModuleList(models).modules():  # a step may write to them, as batch norm does
                module._buffers.update({name: _fp32_copy(buffer) for name, buffer in module._buffers.items()})
            weights = {name: weight for name, weight in models[0].named_parameters() if weight.requires_grad}
            try:
                loss = float(step())
                return cls(loss, {name: sketch(name, w.grad) for name, w in weights.items() if w.grad is not None})
            finally:
                for weight in weights.values():
                    weight.grad = None

    def difference(self, true: "Outcome", tolerance: float = Check.logic_tolerance) -> str | None:
        """How it differs from the true step, if by more than fp32's rounding."""
        if not abs(self.loss - true.loss) <= tolerance * abs(true.loss) + 1e-6:
            return f"the loss would be {self.loss:.6g} in place of {true.loss:.6g}"
        names = sorted(self.gradients.keys() | true.gradients.keys())
        pairs = {name: (self.gradients.get(name, 0), true.gradients.get(name, 0)) for name in names}
        norms = {name: float(np.linalg.norm(theirs)) for name, (_, theirs) in pairs.items()}
        gaps = {name: float(np.linalg.norm(ours - theirs)) for name, (ours, theirs) in pairs.items()}
        whole = math.hypot(*norms.values()) or 1
        if not (error := math.hypot(*gaps.values()) / whole) <= tolerance:
            return f"the gradient would be off by {error:.2g}"
        floor = Check.tensor_floor * whole / math.sqrt(len(names) or 1)  # a gradient that cancels is mostly rounding
        for name in names:
            if (error := gaps[name] / max(norms[name], floor)) > ONE_TENSOR * tolerance:
                return f"the gradient of {name} would be off by {error:.2g}"
        return None
