"""Routing a model's attention calls to the variable-length kernels."""

from collections import Counter
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from sweeper.errors import Unsupported
from sweeper.kernels import card, cudnn, short_attention, varlen
from sweeper.kernels.checks import Kernel, KernelChecks
from sweeper.kernels.gathering import gathered
from sweeper.kernels.varlen import BOUNDS, Bounds, DeviceBounds
from sweeper.models.masks import Window, Windows

IMPLEMENTATION = "sweeper_sdpa"  # our entry in transformers' registry; only a model that is set to it is affected
UNGROUPED = "sweeper_sdpa_ungrouped"  # the same, for a GPU on which flash cannot run
VARLEN = "sweeper_attend"  # the keyword under which a model passes `Varlen` down to its layers
EFFICIENT = "memory-efficient"  # the kernel of sdpa that takes a whole row, and runs on any GPU
KERNELS: dict[str, Kernel] = {
    "flash": varlen.flash,
    EFFICIENT: varlen.efficient,
    "cudnn": cudnn.attend,
    "triton": short_attention.attend,
    "flash2": partial(varlen.flash_package, "flash_attn"),
    "flash3": partial(varlen.flash_package, "flash_attn_interface"),
}


class Varlen:
    """Attention within the bounds of a batch. fp32, and a backend without a kernel, take the plain form."""

    def __init__(self, backend: str, dtype: torch.dtype, checks: KernelChecks, windows: Windows) -> None:
        self.backend = backend
        self.dtype = dtype
        self.checks = checks
        self.windows = windows
        self.calls: Counter[str] = Counter()
        self.cudnn_sequences = 0

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # or each new set of lengths would compile again
    def attend(self, module: Any, bounds: Bounds, heads: list[Tensor], options: dict[str, Any]) -> Tensor:
        """`heads` are the query, key and value. They and the output are (tokens, heads, head size)."""
        size = heads[0].shape[2]
        # Only a module that a patch has brought is unknown.
        window, causal = self.windows.get(module, Window(options.get("sliding_window")))
        scale = options.get("scaling") or size**-0.5
        dropout = options.get("dropout") or 0.0
        call = varlen.Call(bounds, scale, window, options.get("softcap"), dropout, causal)
        if options.get("s_aux") is not None or options.get("position_bias") is not None:
            raise Unsupported(
                f"{self.backend} takes no attention sinks or biases here; try batching=padded attention=eager"
            )
        flat = [part.to(self.dtype) for part in heads]
        if bounds.keys:
            flat[1:] = (gathered(part, bounds.keys.index) for part in flat[1:])
        in_one_call = self.backend == EFFICIENT and varlen.efficient_takes(call, *flat)
        if self.dtype is torch.float32 and (isinstance(bounds, DeviceBounds) or in_one_call):
            self.calls[EFFICIENT] += 1
            return varlen.efficient(call, *flat)
        suits = self.backend != EFFICIENT or isinstance(bounds, DeviceBounds) or varlen.efficient_takes(call, *flat)
        if self.backend not in KERNELS or self.dtype is torch.float32 or not suits:
            self.calls["sdpa, one sequence at a time"] += 1
            return varlen.plain(call, *flat)
        self.calls[self.backend] += 1
        self.cudnn_sequences += cudnn.count_long(call) if self.backend == "cudnn" else 0
        name = f"{self.backend} attention" + (f" in a window of {window}" if window else "")
        return self.checks.run(name, partial(KERNELS[self.backend], call), partial(varlen.plain, call), *flat)


def _forward(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any = None, **kwargs: Any) -> Any:
    """Variable-length attention for a batch that brings its bounds, and transformers' sdpa for any other."""
    if VARLEN in kwargs:
        heads = [part.transpose(1, 2).flatten(0, 1) for part in (query, key, value)]
        return kwargs[VARLEN].attend(module, kwargs.get(BOUNDS), heads, kwargs).unflatten(0, (len(query), -1)), None
    mask = kwargs.pop("attention_mask", mask)
    return sdpa_attention_forward(module, query, key, value, mask, **kwargs)


def _ungrouped(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`_forward`, with a key and a value head for each query head.

    Without flash, sdpa gives grouped heads to its math kernel, which holds every score: in fp32, 12 GB per copy for
    32 heads and 10,000 tokens.
    """
    if VARLEN not in kwargs and (groups := query.shape[1] // key.shape[1]) > 1:
        key = key.repeat_interleave(groups, dim=1)
        value = value.repeat_interleave(groups, dim=1)
        module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))  # or transformers may repeat them again
    return _forward(module, query, key, value, *args, **kwargs)


def lacks_flash(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this is a GPU on which flash cannot run. For heads that it does not take, transformers repeats."""
    return device.type == "cuda" and (dtype is torch.float32 or card.is_before_ampere(device))


for name, function in ((IMPLEMENTATION, _forward), (UNGROUPED, _ungrouped)):
    AttentionInterface.register(name, function)
    AttentionMaskInterface.register(name, sdpa_mask)
