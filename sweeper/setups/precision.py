"""precision: the dtypes of weights and of arithmetic."""

import os
from typing import Any

import torch

from sweeper.errors import Unsupported
from sweeper.records.config.setup import Dtype, Precision
from sweeper.setups.trace import Trace

DTYPES = {Dtype.fp32: torch.float32, Dtype.bf16: torch.bfloat16, Dtype.fp16: torch.float16}


def compute_dtype(precision: Precision) -> torch.dtype:
    assert precision.dtype, "planning fills in the dtype"
    return DTYPES[precision.dtype]


def set_tf32(precision: Precision) -> None:
    torch.backends.cuda.matmul.allow_tf32 = precision.tf32
    torch.backends.cudnn.allow_tf32 = precision.tf32  # on by default
    if precision.exact:
        os.environ["TRITON_F32_DEFAULT"] = "ieee"  # Triton's dot uses TF32 unless told


def cast(model: Any, precision: Precision, device: torch.device, frozen_too: bool) -> None:
    """Cast the weights as they are moved, one by one. `model.to` would round buffers too, such as RoPE's."""
    keep_wide = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for name, weight in model.named_parameters():
        wide = (weight.requires_grad and not precision.pure) or any(part in name for part in keep_wide)
        dtype = torch.float32 if wide else compute_dtype(precision)
        if frozen_too or weight.requires_grad:
            weight.data = weight.data.to(device, dtype if weight.is_floating_point() else None)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


def autocast(precision: Precision, device: torch.device) -> torch.autocast:
    mixed = precision.dtype is not Dtype.fp32 and not precision.pure
    return torch.autocast(device.type, dtype=compute_dtype(precision) if mixed else None, enabled=mixed)


def loss_scaler(precision: Precision, device: torch.device) -> torch.amp.GradScaler:
    if precision.dtype is Dtype.fp16 and precision.pure:
        raise Unsupported("pure fp16 has no fp32 gradients for loss scaling to work on")
    return torch.amp.GradScaler(device.type, enabled=precision.dtype is Dtype.fp16)


def prove(precision: Precision, trace: Trace, device: torch.device) -> str:
    dtype = compute_dtype(precision)
    if not trace.linear_dtypes[dtype] and not precision.exact:
        raise Unsupported(f"no matrix product was computed in {precision.dtype}")
    if precision.tf32 and not _rounds_to_tf32(device):
        raise Unsupported("this GPU does not compute in TF32")
    if precision.exact and _rounds_to_tf32(device):
        raise Unsupported("fp32 products are rounded to TF32 here; is NVIDIA_TF32_OVERRIDE set?")
    name = "TF32" if precision.tf32 else precision.dtype
    return f"precision: {trace.linear_dtypes[dtype]} of {trace.linear_dtypes.total()} matrix products ran in {name}"


def _rounds_to_tf32(device: torch.device) -> bool:
    # TF32 keeps 10 bits of mantissa, so it cannot tell this value from 1.
    nearly_one = torch.full((256, 256), 1 + 2**-14, device=device)
    return bool((nearly_one @ torch.eye(256, device=device) == 1).all())
