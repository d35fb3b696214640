"""checkpointing: which layers are computed again in the backward pass, instead of keeping activations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from sweeper.errors import Unsupported
from sweeper.records.config import CheckpointMode, Setup
from sweeper.setups.layers import decoder_layers


class Checkpointer:
    """Wraps the layers itself: transformers' switch is all or nothing, and is silently off under `eval()`."""

    def __init__(self, model: Any, setup: Setup) -> None:
        self.mode = setup.checkpointing.mode
        self.threshold = setup.threshold_tokens
        self.model = model
        self.active = False
        self.requested = 0
        self.computed = 0
        if self.mode is not CheckpointMode.none:
            self._wrap_layers()

    def limit(self, tokens: int) -> None:
        """From now on, checkpoint every micro-batch over this size, at the least."""
        if self.mode is CheckpointMode.none:
            self._wrap_layers()
            self.mode, self.threshold = CheckpointMode.above, tokens
        self.threshold = min(self.threshold, tokens)
        self.requested = self.computed = 0

    def begin(self, tokens: int) -> None:
        """Decide for the coming micro-batch."""
        self.active = self.mode is CheckpointMode.full or tokens > self.threshold

    def prove(self) -> str:
        """Call after a backward pass."""
        recomputed = self.computed - self.requested
        if not recomputed and (self.requested or self.mode is CheckpointMode.full):
            raise Unsupported("checkpointing recomputed no layer")
        if self.mode is CheckpointMode.above and not recomputed:
            return f"checkpointing: no micro-batch was above {self.threshold:,} tokens, so none was recomputed"
        return f"checkpointing: {recomputed} layer calls were recomputed"

    def _wrap_layers(self) -> None:
        for layer in decoder_layers(self.model):
            layer.forward = partial(self._forward, layer.forward)

    def _forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (self.active and torch.is_grad_enabled()):
            return forward(*args, **kwargs)

        def counted(*args: Any) -> Any:
            self.computed += 1
            return forward(*args, **kwargs)

        self.requested += 1
        # The reentrant kind gives adapters no gradient when the embeddings are frozen.
        return checkpoint(counted, *args, use_reentrant=False)
