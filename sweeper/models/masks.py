"""Reading each attention layer's sliding window from the mask that the model builds for it.

Variable-length kernels take a window and no mask, and several families state their window nowhere but in the mask.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, sdpa_mask

from sweeper.errors import Unsupported
from sweeper.models.structure import run_backbone
from sweeper.models.trace import PROBE_TOKENS

IMPLEMENTATION = "sweeper_sdpa_masks"  # in transformers' registry; a model is set to it for one forward pass
WINDOW = "sweeper_window"  # an attribute of a mask whose form is known, and the keyword that records a window
FAR = 2**20  # a position past any window


class Window(NamedTuple):
    size: int | None  # counts the token itself; None: it has no end
    causal: bool = True


Windows = dict[nn.Module, Window]  # by attention module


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
    unskipped = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    mask = sdpa_mask(mask_function=mask_function, **kwargs | unskipped)
    # transformers vmaps the overlays that a model writes itself, and those may hold only the probe's positions.
    if mask is not None and not kwargs.get("use_vmap"):
        forms = Window(local_size), Window(local_size and local_size + 1, causal=False)
        window = next((each for each in forms if _describes(each, mask_function, mask.device)), None)
        if window:
            setattr(mask, WINDOW, window)
    return mask


def _describes(window: Window, mask_function: Callable[..., Tensor], device: torch.device) -> bool:
    """Whether two queries far beyond the probe see just the keys in that window. A chunk's queries cannot both."""
    if mask_function is causal_mask_function:  # nothing is laid over it
        return window == Window(None)
    size = window.size or FAR
    keys = torch.arange(4 * size if window.size else FAR, device=device)
    queries = keys[len(keys) // 2 :][:2, None]
    first = keys[:1]
    distance = queries - keys
    expected = (distance.abs() < size) & ((distance >= 0) | (not window.causal))
    return bool((mask_function(first, first, queries, keys) == expected).all())


def _record(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any = None, **kwargs: Any) -> Any:
    mask = kwargs.get("attention_mask", mask)
    if WINDOW in kwargs and not (
        hasattr(mask, WINDOW) and kwargs[WINDOW](module, getattr(mask, WINDOW)) == getattr(mask, WINDOW)
    ):
        problem = f"the mask of {type(module).__name__} is not causal, whole or a sliding window"
        raise Unsupported(
            f"{problem}, which is all that variable-length attention takes; try batching=padded attention=eager"
        )
    return value.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[3]), None


AttentionInterface.register(IMPLEMENTATION, _record)
AttentionMaskInterface.register(IMPLEMENTATION, _labelled_mask)
