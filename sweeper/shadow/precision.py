"""Which precision a user's model trains in. A weight that trains always keeps its dtype."""

from dataclasses import replace

import torch
from torch import nn

from sweeper.models.quantized import is_castable
from sweeper.models.traversal import parameters_of
from sweeper.options.precision import Dtype, Precision
from sweeper.shadow import switches

NARROW_DTYPES = {torch.bfloat16: Dtype.bf16, torch.float16: Dtype.fp16}


def as_written(model: nn.Module, autocast: Dtype | None) -> Precision:
    """The precision of a script that runs this model under `autocast`, or under none."""
    if autocast:
        return Precision(autocast)
    weights = [weight for weight in parameters_of(model) if is_castable(weight)]
    stored = next((NARROW_DTYPES[weight.dtype] for weight in weights if weight.dtype in NARROW_DTYPES), None)
    if stored:
        trains_narrow = all(weight.dtype in NARROW_DTYPES for weight in weights if weight.requires_grad)
        return Precision(stored, pure=trains_narrow and any(weight.requires_grad for weight in weights), autocast=False)
    on_gpu = any(weight.is_cuda for weight in weights)
    return Precision(Dtype.fp32, tf32=on_gpu and switches.read()["matmul_tf32"])


def fitted(wanted: Precision, model: nn.Module) -> Precision:
    """`wanted`, under autocast if the model trains fp32 weights, which a pure precision would have to cast."""
    trains_in_fp32 = any(weight.requires_grad and weight.dtype is torch.float32 for weight in parameters_of(model))
    return replace(wanted, pure=wanted.pure and not trains_in_fp32)


def obstacle(wanted: Precision, model: nn.Module) -> str | None:
    """Why this model cannot compute in that precision."""
    trained = {NARROW_DTYPES.get(weight.dtype) for weight in parameters_of(model) if weight.requires_grad}
    other = next(iter(trained - {None, wanted.dtype}), None)
    return f"the script trains weights in {other}, and they keep their dtype" if other else None
