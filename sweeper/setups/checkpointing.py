"""checkpointing: which layers are computed again in the backward pass, instead of keeping activations."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from sweeper.errors import Unsupported
from sweeper.records.config.setup import CheckpointMode, Setup

aten = torch.ops.aten
COSTLY = [
    aten.mm.default,
    aten.addmm.default,
    aten._flash_attention_forward.default,
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
]
THIN = 128  # a product that sums over no more than this, such as LoRA's second, is cheaper to redo than to keep


class Checkpointer:
    """Wraps the layers itself: transformers' switch is all or nothing, and is silently off under `eval()`."""

    def __init__(self, layers: list[torch.nn.Module], setup: Setup) -> None:
        self.mode = setup.checkpointing.mode
        self.threshold = setup.threshold_tokens
        self.depth = len(layers)
        self.active = 0  # the first so many layers are checkpointed
        self.requested = self.computed = 0
        for index, layer in enumerate(layers):
            layer.forward = partial(self._forward, index, layer.forward)

    def checkpoint_all(self) -> None:
        self.mode = CheckpointMode.full
        self.requested = self.computed = 0

    def begin(self, tokens: int) -> None:
        """Decide for the coming micro-batch."""
        over = max(0, 1 - self.threshold / tokens)
        shares = {CheckpointMode.none: 0, CheckpointMode.above: over > 0, CheckpointMode.partial: over}
        self.active = math.ceil(self.depth * shares.get(self.mode, 1))

    def prove(self) -> str:
        """Call after a backward pass."""
        recomputed = self.computed - self.requested
        if not recomputed and (self.requested or self.mode in (CheckpointMode.full, CheckpointMode.selective)):
            raise Unsupported("checkpointing recomputed no layer")
        if not recomputed and self.mode is not CheckpointMode.none:
            return f"checkpointing: no micro-batch was above {self.threshold:,} tokens, so none was recomputed"
        return f"checkpointing: {recomputed} layer calls were recomputed"

    def _forward(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if index >= self.active or not torch.is_grad_enabled():
            return forward(*args, **kwargs)

        def counted(*args: Any) -> Any:
            self.computed += 1
            return forward(*args, **kwargs)

        self.requested += 1
        selective = self.mode is CheckpointMode.selective
        contexts = partial(create_selective_checkpoint_contexts, _keeps) if selective else noop_context_fn
        # The reentrant kind gives adapters no gradient when the embeddings are frozen.
        return checkpoint(counted, *args, use_reentrant=False, context_fn=contexts)


def _keeps(_: Any, operation: Any, *args: Any, **kwargs: Any) -> bool:
    return operation in COSTLY and (operation not in COSTLY[:2] or args[-1].shape[0] > THIN)
