"""Showing that a model computes an example in a packed row as it would alone."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from sweeper.errors import Unsupported
from sweeper.kernels.varlen import BOUNDS, Bounds
from sweeper.models.structure import run_backbone
from sweeper.models.trace import PROBE_TOKENS

FIRST = 9  # tokens in the first of two examples; odd, so that the second is out of step with any block size
FP32_ROUNDING, HALF_ROUNDING = 0.01, 0.1  # above what a deep model's hidden states suffer from TF32, and from bf16


def require_separate_examples(model: Any, device: torch.device, keywords: dict[str, Any]) -> None:
    """Refuse a model in which a packed example depends on the one before it, or on its place in the row.

    Any layer that mixes tokens can do that, such as a convolution or a state-space scan, so none is named here.
    """
    first, second = torch.arange(2, 2 + PROBE_TOKENS, device=device).tensor_split([FIRST])

    def packed(before: Tensor) -> Tensor:
        bounds = Bounds([len(before), len(second)], device)
        positions = torch.cat([torch.arange(length, device=device) for length in bounds.lengths])[None]
        inputs = keywords | {BOUNDS: bounds, "position_ids": positions}
        return run_backbone(model, torch.cat([before, second]), **inputs)[FIRST:]

    # Experts mix no tokens, but their rounding depends on the other tokens' routing. Without them, equal means equal.
    with ExitStack() as stack:
        for name, module in model.named_modules():
            if name.endswith(".experts") or type(module).__name__.endswith("Experts"):
                stack.enter_context(module.register_forward_hook(_zeros))
        after_first, after_another = packed(first), packed(first + PROBE_TOKENS)
        alone = run_backbone(model, second, **keywords, **{BOUNDS: Bounds([len(second)], device)})
    if not torch.equal(after_first, after_another):
        cause = "a convolution, a recurrence or an attention mask of this model reaches across their bounds"
        raise Unsupported(f"packed examples leak: {cause}; try batching=padded")
    in_fp32 = model.dtype is torch.float32 and not torch.is_autocast_enabled(device.type)
    if (after_first - alone).norm() > (FP32_ROUNDING if in_fp32 else HALF_ROUNDING) * alone.norm():
        raise Unsupported("this model does not count a packed example's positions from 0; try batching=padded")


def _zeros(module: Any, args: Any, output: Any) -> Tensor | None:
    return torch.zeros_like(output) if isinstance(output, Tensor) else None
