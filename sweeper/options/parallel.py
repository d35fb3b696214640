"""parallel: one cell on several processes, with one GPU each."""

from dataclasses import dataclass
from enum import StrEnum, auto

from sweeper.config import Count
from sweeper.options.base import Change, Context, Depth, Destination, Export, Option, Target


class Strategy(StrEnum):
    none = auto()
    ddp = auto()
    zero = auto()  # DDP, with the optimizer's state sharded


@dataclass
class Parallel(Option):
    depth = Depth.job

    strategy: Strategy = Strategy.none
    processes: Count = 1

    @property
    def active(self) -> bool:
        return self.strategy is not Strategy.none

    def require_support(self, context: Context) -> None:
        if self.active:
            context.require_autograd("a parallel strategy")
            context.require_own_loop("parallel strategy")

    def export(self, to: Destination) -> Export:
        return Export(gap=f"Its launcher must start it on {self.processes} GPUs." if self.processes > 1 else None)

    def install(self, target: Target, change: Change) -> None:
        """Needs the process group."""
        from torch import distributed, nn
        from torch.nn.parallel import DistributedDataParallel as DDP

        # DDP has to see the whole forward pass, and the loss is computed outside the model.
        whole = nn.ModuleList([target.model])
        whole.forward = target.loss
        may_skip_weights = not target.causal_lm or _may_skip_weights(target)
        target.ddp = DDP(whole, broadcast_buffers=False, init_sync=False, find_unused_parameters=may_skip_weights)
        change.on_undo(target.ddp._remove_autograd_hooks)
        target.sharded_optimizer = self.strategy is Strategy.zero
        size, backend = distributed.get_world_size(), distributed.get_backend()
        change.proofs.append(f"parallel: {size} processes exchanged gradients through {backend}")


def _may_skip_weights(target: Target) -> bool:
    """Whether a backward pass can leave a trainable weight without a gradient, for which DDP would wait in vain.

    Experts and dropped layers do so at times. Whatever text never reaches, such as cross-attention, does so always.
    """
    import torch

    from sweeper.kernels.varlen import BOUNDS, Bounds
    from sweeper.models.structure import expert_blocks
    from sweeper.models.trace import PROBE_TOKENS

    model, keywords = target.model, target.keywords
    if expert_blocks(model) or any(getattr(module, "layerdrop", 0) for module in model.modules()):
        return True
    inputs = keywords | {BOUNDS: Bounds([PROBE_TOKENS], target.device)} if keywords else {}
    with torch.compiler.set_stance("force_eager"):
        with target.autocast():
            output = model(input_ids=torch.arange(PROBE_TOKENS, device=target.device)[None], use_cache=False, **inputs)
        if output.logits.requires_grad:
            output.logits.sum().backward()
    skips = any(weight.requires_grad and weight.grad is None for weight in model.parameters())
    model.zero_grad()
    return skips
