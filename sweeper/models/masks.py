"""Reading each attention layer's sliding window from the mask that the model builds for it.

Variable-length kernels take a window and no mask, and several families state their window nowhere but in the mask.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, sdpa_mask

from sweeper.errors import Unsupported
from sweeper.models.structure import run_backbone
from sweeper.models.trace import PROBE_TOKENS

IMPLEMENTATION = "sweeper_sdpa_masks"  # in transformers' registry; a model is set to it for one forward pass
WINDOW = "sweeper_window"  # an attribute of a mask that is shown to be causal, and the keyword that records a window
FAR = 2**20  # a position past any window

Windows = dict[nn.Module, int | None]  # by attention module; None: it sees every earlier token


def read_windows(model: Any, device: torch.device) -> Windows:
    """The window of each attention module that gets the model's keywords. Any other kind of mask is refused."""
    windows: Windows = {}
    before = model.config._attn_implementation
    model.set_attn_implementation(IMPLEMENTATION)
    ids = torch.arange(PROBE_TOKENS, device=device)
    unpadded = torch.ones_like(ids)[None]  # without one, transformers 4 lays a mask for packed examples over its own
    # A function, since the hooks of a device_map would pass a copy of the dict on.
    run_backbone(model, ids, attention_mask=unpadded, **{WINDOW: windows.setdefault})
    model.set_attn_implementation(before)
    return windows


def _labelled_mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **kwargs: Any) -> Tensor:
    """The model's mask, labelled with its window if that describes it."""
    mask = sdpa_mask(mask_function=mask_function, **kwargs | {"allow_is_causal_skip": False})
    # transformers vmaps the overlays that a model writes itself, and those may hold only the probe's positions.
    if mask is not None and not kwargs.get("use_vmap") and _is_causal(mask_function, local_size, mask.device):
        setattr(mask, WINDOW, local_size)
    return mask


def _is_causal(mask_function: Callable[..., Tensor], window: int | None, device: torch.device) -> bool:
    """Whether two queries far beyond the probe see just their `window` latest keys. A chunk's queries cannot both."""
    if mask_function is causal_mask_function and not window:  # nothing is laid over it
        return True
    keys = torch.arange(2 * window + 2 if window else FAR, device=device)
    queries, first = keys[-3:-1, None], keys[:1]
    distance = queries - keys
    return bool((mask_function(first, first, queries, keys) == (distance >= 0) & (distance < (window or FAR))).all())


def _record(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any = None, **kwargs: Any) -> Any:
    mask = kwargs.get("attention_mask", mask)
    if WINDOW in kwargs and not (
        hasattr(mask, WINDOW) and kwargs[WINDOW](module, getattr(mask, WINDOW)) == getattr(mask, WINDOW)
    ):
        problem = f"the mask of {type(module).__name__} is neither causal nor a sliding window"
        raise Unsupported(
            f"{problem}, which is all that variable-length attention takes; try batching=padded attention=eager"
        )
    return value.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[3]), None


AttentionInterface.register(IMPLEMENTATION, _record)
AttentionMaskInterface.register(IMPLEMENTATION, _labelled_mask)
