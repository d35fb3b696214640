"""checkpointing: which layers are recomputed in the backward pass, instead of keeping their activations."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from typing import Any, Self

from sweeper.config import Count
from sweeper.errors import Unsupported
from sweeper.options.base import Change, Context, Destination, Export, Option, Target
from sweeper.options.view import SetupView

# The operators whose results selective checkpointing keeps.
MATMULS = {"aten.mm.default", "aten.addmm.default"}
SDPA_KERNELS = ("cudnn_attention", "efficient_attention", "flash_attention", "flash_attention_for_cpu")
ATTENTION = {"aten._flash_attention_forward.default", *(f"aten._scaled_dot_product_{k}.default" for k in SDPA_KERNELS)}
SMALL_INNER_DIM = 128  # a matmul this small, such as LoRA's second, is cheaper to recompute than to keep
CheckpointMode = StrEnum("CheckpointMode", "full none above partial selective")


@dataclass
class Checkpointing(Option):
    named_by = "mode"
    export_covers = ("mode", "threshold")

    mode: CheckpointMode = CheckpointMode.full
    threshold: Count | None = None  # tokens in a micro-batch; null: the budget

    @property
    def depends_on_size(self) -> bool:
        return self.mode in (CheckpointMode.above, CheckpointMode.partial)

    @property
    def all_or_nothing(self) -> bool:
        return self.mode in (CheckpointMode.full, CheckpointMode.none)

    def resolve(self, context: Context) -> Self:
        no_backward = self.mode is CheckpointMode.full and not context.model.autograd
        return replace(self, mode=CheckpointMode.none) if no_backward else self

    def shrunk(self, factor: int) -> Self:
        return replace(self, threshold=self.threshold and max(1, self.threshold // factor))

    def as_run(self, setup: SetupView, step_tokens: int, longest: int) -> Self:
        if not self.depends_on_size:
            return self
        largest_batch = max(longest, setup.budget.as_run(setup, step_tokens, longest).tokens)
        if setup.threshold_tokens >= largest_batch:
            return type(self)(CheckpointMode.none)
        return replace(self, threshold=setup.threshold_tokens)

    def on_short_batches(self) -> Self:
        return self if self.mode is CheckpointMode.none else type(self)(CheckpointMode.full)

    def require_support(self, context: Context) -> None:
        setup = context.setup
        if self.mode is not CheckpointMode.none:
            context.require_autograd("checkpointing")
        if not self.all_or_nothing:
            context.require_own_loop("partial checkpointing")
        if self.mode is CheckpointMode.selective and setup.compiled:
            raise Unsupported("selective checkpointing cannot see the operations of a compiled layer")
        if self.mode is CheckpointMode.selective and ("rope" in setup.kernels.liger or setup.attention.name == "cudnn"):
            raise Unsupported("Liger's RoPE and cuDNN attention overwrite what selective checkpointing would keep")
        if self.mode is CheckpointMode.selective and setup.attention.name == "triton":
            raise Unsupported("selective checkpointing cannot see into our Triton kernels")

    def is_on_in(self, to: Destination) -> bool:
        """Whether a trainer that checkpoints all or nothing has to checkpoint."""
        if self.depends_on_size:  # on if the largest batch would have been checkpointed at all, or it may not fit
            return to.setup.batching.nearest_batch(to).most_tokens > to.setup.threshold_tokens
        return self.mode is not CheckpointMode.none

    def export(self, to: Destination) -> Export:
        on = self.is_on_in(to)
        inverted = to.trainer == "llamafactory"
        settings = {"disable_gradient_checkpointing": not on} if inverted else {"gradient_checkpointing": on}
        return Export(settings, None if self.all_or_nothing else "It checkpoints all layers of every batch, or none.")

    def install(self, target: Target, change: Change) -> None:
        """Wraps the layers itself: transformers' switch is all or nothing, and is silently off under `eval()`."""
        from sweeper.models import structure
        from sweeper.models.traversal import foreign_hooks

        if target.causal_lm and structure.checkpoints_itself(target.model):
            structure.switch_own_checkpointing(target.model, on=False)
            if not foreign_hooks(target.model):  # which may want those gradients
                structure.drop_input_gradients(target.model)
        checkpointer = Checkpointer(self.mode, self.threshold or target.setup.budget_tokens, len(target.layers))
        for index, layer in enumerate(target.layers):
            layer.forward = partial(checkpointer.forward, target, index, layer.forward)
        target.checkpoints = self.mode is not CheckpointMode.none
        change.around_batch = checkpointer.for_batch
        change.prove_step = checkpointer.prove


@dataclass
class Checkpointer:
    mode: CheckpointMode
    threshold: int
    layers: int
    active: int = 0  # this many leading layers are checkpointed
    requested: int = 0  # calls of checkpointed layers
    computed: int = 0  # the same, with their recomputations

    def for_batch(self, tokens: int) -> AbstractContextManager[None]:
        """Choose the layers to checkpoint for a micro-batch of this size."""
        over = max(0, 1 - self.threshold / tokens)
        shares = {CheckpointMode.none: 0, CheckpointMode.above: over > 0, CheckpointMode.partial: over}
        self.active = math.ceil(self.layers * shares.get(self.mode, 1))
        return nullcontext()

    def forward(self, target: Target, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        import torch
        from torch.utils.checkpoint import create_selective_checkpoint_contexts, noop_context_fn

        from sweeper.kernels.recomputing import checkpoint

        if index >= self.active or not torch.is_grad_enabled():
            return forward(*args, **kwargs)

        def counted(*args: Any) -> Any:
            self.computed += 1
            return forward(*args, **kwargs)

        self.requested += 1
        selective = self.mode is CheckpointMode.selective
        contexts = partial(create_selective_checkpoint_contexts, _is_kept) if selective else noop_context_fn
        with target.around_checkpoint(args[0] if args else None):
            # The reentrant kind gives adapters no gradient when the embeddings are frozen.
            return checkpoint(counted, *args, use_reentrant=False, context_fn=contexts)

    def prove(self) -> list[str]:
        recomputed = self.computed - self.requested
        if not recomputed and (self.requested or self.mode in (CheckpointMode.full, CheckpointMode.selective)):
            raise Unsupported("checkpointing recomputed no layer")
        if not recomputed and self.mode is not CheckpointMode.none:
            return [f"checkpointing: no micro-batch was above {self.threshold:,} tokens, so none was recomputed"]
        return [f"checkpointing: {recomputed} layer calls were recomputed"]


def _is_kept(_: Any, operator: Any, *args: Any, **kwargs: Any) -> bool:
    return args[-1].shape[0] > SMALL_INNER_DIM if str(operator) in MATMULS else str(operator) in ATTENTION
