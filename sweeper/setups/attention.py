"""attention: which implementation computes it."""

from typing import Any

import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from sweeper.errors import Unsupported
from sweeper.records.config import Attention, Backend
from sweeper.setups.trace import Trace


def apply(model: Any, attention: Attention) -> None:
    AttentionInterface.register("sdpa", _sdpa)
    model.set_attn_implementation(str(attention.backend))
    if model.config._attn_implementation != attention.backend:
        raise Unsupported(f"this model cannot switch to {attention.backend} attention")


def prove(attention: Attention, trace: Trace, patched: bool) -> str:
    calls = trace.calls["scaled_dot_product_attention"]
    # A user's patch may bring attention of its own.
    if not patched and bool(calls) != (attention.backend is Backend.sdpa):
        raise Unsupported(f"attention is set to {attention.backend}, but the model called sdpa {calls} times")
    return f"attention: {attention.backend}, with {calls} calls of sdpa in a forward pass"


def _sdpa(module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """transformers' own, but for one case: torch's fused fp32 kernel takes no grouped heads, and the
    fallback holds every score, which is 12 GB a copy for 32 heads and 10,000 tokens.
    """
    mask = args[0] if args else kwargs.get("attention_mask")
    if query.is_cuda and value.dtype is torch.float32 and mask is None:
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    return sdpa_attention_forward(module, query, key, value, *args, **kwargs)
