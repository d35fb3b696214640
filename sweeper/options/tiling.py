"""tiling: the MLP and the loss on a part of a long micro-batch at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from sweeper.config import Count
from sweeper.errors import Unsupported
from sweeper.options.base import Change, Context, Option
from sweeper.options.checkpointing import CheckpointMode
from sweeper.options.view import SetupView

SHORT_TILE = 48  # tokens, which even the start-up check's batches exceed
LOSS_SHARE = 4  # a chunk of logits has at most this many times fewer tokens than a tile, since it is far wider
MLP_NAMES = ("mlp", "feed_forward", "ffn")


@dataclass
class Tiling(Option):
    tokens: Count | None = None  # the most in a tile; null: no tiles

    @property
    def active(self) -> bool:
        return self.tokens is not None

    def shrunk(self, factor: int) -> Self:
        return replace(self, tokens=self.tokens and max(1, self.tokens // factor))

    def as_run(self, setup: SetupView, step_tokens: int, longest: int) -> Self:
        largest_batch = max(longest, setup.budget.as_run(setup, step_tokens, longest).tokens)
        return self if (self.tokens or 0) < largest_batch else type(self)()

    def on_short_batches(self) -> Self:
        return replace(self, tokens=self.tokens and min(self.tokens, SHORT_TILE))

    def require_support(self, context: Context) -> None:
        if not self.active:
            return
        context.require_causal_lm("tiling")
        context.require_own_loop("tiling")
        setup = context.setup
        if setup.compiled or setup.graphs.active or setup.checkpointing.mode is CheckpointMode.selective:
            raise Unsupported("tiles are recomputed in Python, where compile, graphs and selective cannot follow")

    def install(self, target: Any, change: Change) -> None:
        import torch

        from sweeper.models.structure import expert_blocks

        assert self.tokens
        tiler = Tiler(self.tokens)
        experts = set(expert_blocks(target.model).values())
        for module in (layer._modules.get(name) for layer in target.layers for name in MLP_NAMES):
            if module is not None and experts.isdisjoint(module.modules()):  # a router's outputs are read elsewhere
                module.forward = partial(tiler.forward, module, module.forward)
        with target.autocast(), torch.no_grad():
            target.task.probe(target)
        if not tiler.proven:
            raise Unsupported("the model has no dense MLP that takes hidden states alone, and each token apart")
        tiler.probing, change.prove_step = False, tiler.prove
        target.loss_chunk = min(target.loss_chunk, max(1, self.tokens // LOSS_SHARE))
        change.proofs.append(f"tiling: {len(tiler.proven)} MLPs treat each token apart")


@dataclass
class Tiler:
    tokens: int
    calls: int = 0  # that were tiled
    probing: bool = True
    proven: set[Any] = field(default_factory=set)  # the MLPs that treat each token apart

    def forward(self, module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        import torch

        from sweeper.kernels.tiled import tiled
        from sweeper.models.independence import is_token_wise

        if kwargs or len(args) != 1 or not isinstance(x := args[0], torch.Tensor) or x.ndim != 3:
            return forward(*args, **kwargs)
        if self.probing and is_token_wise(module, forward, x):
            self.proven.add(module)
        if self.probing or module not in self.proven or x.shape[:2].numel() <= self.tokens:
            return forward(x)
        self.calls += 1
        if not torch.is_grad_enabled():
            tiles = x.reshape(1, -1, x.shape[2]).split(self.tokens, 1)
            return torch.cat(list(map(forward, tiles)), 1).view(x.shape)
        return tiled(forward, x, [weight for weight in module.parameters() if weight.requires_grad], self.tokens)

    def prove(self) -> list[str]:
        if not self.calls:
            raise Unsupported(f"no micro-batch had over {self.tokens:,} tokens, so none was tiled; lower tiling.tokens")
        return [f"tiling: {self.calls} calls of an MLP took at most {self.tokens:,} tokens at a time"]
