"""parallel: one cell on several processes, with one GPU each."""

from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Any, Self

from sweeper.config import AdapterKind, Count, OptimizerKind
from sweeper.errors import Unsupported, is_out_of_memory, summary
from sweeper.options.base import Change, Context, Depth, Destination, Export, Option, Target
from sweeper.options.precision import Dtype, Precision

ReduceDtype = StrEnum("ReduceDtype", "fp32 bf16")
STATE_SHARE = 0.7  # of a device: the most that weights, gradients and moments may take, and leave room to train
# The groups whose options are known to hold up when a weight is whole only while its layer runs.
SHARDABLE = {"precision", "budget", "attention", "batching", "kernels", "fusion", "compile", "checkpointing"}
SHARDABLE |= {"prefix", "tiling", "deterministic", "parallel"}


class Strategy(StrEnum):
    none = auto()
    ddp = auto()
    zero = auto()  # DDP, with the optimizer's state sharded
    fsdp = auto()  # weights, gradients and the optimizer's state are all sharded


@dataclass
class Parallel(Option):
    depth = Depth.job
    named_by = "strategy"

    strategy: Strategy | None = Strategy.none  # null: the least sharding with which the model should fit
    processes: Count = 1
    # The rest is for FSDP.
    reshard: bool = True  # free a layer after its forward pass, and gather it again for its backward pass
    reduce_dtype: ReduceDtype = ReduceDtype.fp32
    offload: bool = False  # shards and the optimizer stay on the host

    @property
    def active(self) -> bool:
        return self.strategy is not Strategy.none

    @property
    def shards(self) -> bool:
        return self.strategy is Strategy.fsdp

    def state_gb(self, context: Context) -> float:
        """What one rank's weights, gradients and Adam's moments take on its device. An adapter's are left out."""
        precision = context.setup.precision
        ranks = self.processes
        full = context.workload.adapter.kind is AdapterKind.full
        width = 4 if precision.dtype is Dtype.fp32 or (full and not precision.pure) else 2
        weights, gradients, moments = (width, width, 2 * width) if full else (width, 0, 0)
        if self.shards:
            per_parameter = 0 if self.offload else (weights + gradients + moments) / ranks
        else:
            keeps_casts = not (context.setup.fusion.casts or context.setup.checkpointing.name == "full")
            cast = 2 if width == 4 and precision.dtype is not Dtype.fp32 and keeps_casts else 0  # autocast's copy
            moments *= not context.setup.offload.of_optimizer
            per_parameter = weights + cast + gradients + moments / (ranks if self.strategy is Strategy.zero else 1)
        if context.workload.quantization.active:
            return context.model.quantized_gb(width)
        return per_parameter * context.model.parameters / 1e9

    def resolve(self, context: Context) -> Self:
        """Where the device's memory is unknown, as on a login node, only FSDP is safe to start from."""
        if self.strategy:
            return self
        room_gb = STATE_SHARE * (context.machine.memory_gb or 0)
        layouts = [replace(self, strategy=each) for each in (Strategy.ddp, Strategy.zero, Strategy.fsdp)]
        return next((layout for layout in layouts if layout.state_gb(context) <= room_gb), layouts[-1])

    def replacing(self, previous: Self) -> Self:
        """A move changes the layout on the devices that the search has. On one device there is none to change."""
        return replace(self, processes=previous.processes) if previous.active else previous

    def require_support(self, context: Context) -> None:
        if self.active:
            context.require_autograd("a parallel strategy")
            context.require_own_loop("parallel strategy")
        if self.shards:
            self._require_shardable(context)
        elif key := next((key for key in ("reshard", "reduce_dtype", "offload") if self._is_set(key)), None):
            raise Unsupported(f"parallel.{key} is an option of parallel=fsdp")

    def twin(self) -> Self:
        return replace(self, reduce_dtype=ReduceDtype.fp32) if self.shards else self

    def export(self, to: Destination) -> Export:
        if not self.active:
            return Export()
        how = {
            Strategy.zero: "DDP and a sharded optimizer (ZeRO stage 1)",
            Strategy.fsdp: f"FSDP2 around each decoder layer, reshard_after_forward={self.reshard}, gradients reduced "
            f"in {self.reduce_dtype}, and {'' if self.offload else 'no '}CPU offload",
        }.get(self.strategy or Strategy.ddp, "DDP")
        return Export(gap=f"Its launcher must start it on {self.processes} GPUs, with {how}.")

    def install(self, target: Target, change: Change) -> None:
        """Needs the process group."""
        from torch import distributed

        size = distributed.get_world_size()
        backend = distributed.get_backend()
        change.proofs.append(f"parallel: {size} processes exchanged gradients through {backend}")
        (self._shard if self.shards else self._replicate)(target, change)

    def _is_set(self, key: str) -> bool:
        return getattr(self, key) != getattr(Parallel, key)

    def _require_shardable(self, context: Context) -> None:
        setup = context.setup
        if setup.graphs.active:
            raise Unsupported("CUDA graphs need each weight at a fixed address, and FSDP frees and gathers them")
        for group, option in setup.options.items():
            if option.active and group not in SHARDABLE and group not in setup.plugins:
                raise Unsupported(f"{group} needs weights that stay whole and in place, and FSDP's do not")
        if context.workload.optimizer.kind is OptimizerKind.muon and not context.workload.optimizer._target_:
            raise Unsupported("Muon orthogonalises whole matrices, and under FSDP a rank updates only its own rows")
        if context.workload.quantization.active:
            raise Unsupported("a 4-bit matrix is packed with its scales, and cannot be cut into rows; try parallel=ddp")
        if setup.precision.fp8:
            raise Unsupported("fp8's layers have not been checked on weights that FSDP gathers")
        if self.offload:
            context.require_gpu("parallel.offload")
            if setup.precision.dtype is Dtype.fp16:
                raise Unsupported("fp16's loss scale is on the GPU, and parallel.offload keeps gradients on the host")

    def _replicate(self, target: Target, change: Change) -> None:
        from torch import nn
        from torch.nn.parallel import DistributedDataParallel as DDP

        # DDP has to see the whole forward pass, and the loss is computed outside the model.
        whole = nn.ModuleList([target.model])
        whole.forward = target.loss
        may_skip_weights = not target.causal_lm or _may_skip_weights(target)
        target.ddp = DDP(whole, broadcast_buffers=False, init_sync=False, find_unused_parameters=may_skip_weights)
        change.on_undo(target.ddp._remove_autograd_hooks)
        target.sharded_optimizer = self.strategy is Strategy.zero

    def _shard(self, target: Any, change: Change) -> None:
        from sweeper.options.parallel.fsdp import Policy, ShardedModel

        model = target.model
        precision = target.setup.precision
        embeddings = [model.get_input_embeddings()] if target.causal_lm else []
        sharded = ShardedModel(model, [*embeddings, *target.layers])
        # Autocast would keep its own copy of each layer for the backward pass. Adapters' copies are small.
        casts = target.causal_lm and not precision.pure and all(weight.requires_grad for weight in model.parameters())
        gather_dtype = precision.torch_dtype if casts else None
        reduce_dtype = Precision(Dtype(self.reduce_dtype)).torch_dtype
        try:
            sharded.shard(target.device, Policy(gather_dtype, reduce_dtype, self.reshard, self.offload))
            _guard(sharded, target)
            change.proofs += [self._prove_sharding(sharded), self._prove_resharding(sharded, target)]
        except Unsupported:
            sharded.restore()
            raise
        target.fsdp = sharded
        change.before_undo = sharded.restore

    def _prove_sharding(self, sharded: Any) -> str:
        from sweeper.kernels.shards import local

        weights = sharded.weights.values()
        held = sum(local(weight).numel() for weight in weights)
        whole = sum(weight.numel() for weight in weights)
        on_host = sum(local(weight).numel() for weight in weights if local(weight).is_cpu)
        where = f", {on_host / held:.0%} of them on the host" if self.offload else ""
        return f"parallel: this rank holds {held:,} of {whole:,} parameters{where}, and reduces in {self.reduce_dtype}"

    def _prove_resharding(self, sharded: Any, target: Any) -> str:
        import torch

        def probe() -> int:
            target.task.probe(target)
            return sharded.gathered_units()

        try:
            with target.autocast(), torch.no_grad(), torch.compiler.set_stance("force_eager"):
                gathered = sharded(probe)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            cause = "it may read a layer's weight from outside that layer, or hold on to a weight that FSDP replaced"
            raise Unsupported(f"the model fails under FSDP; {cause}: {summary(error)}") from error
        sharded.reshard()
        return f"parallel: {gathered} of FSDP's {len(sharded.units)} units were still gathered after a forward pass"


def _guard(sharded: Any, target: Target) -> None:
    """Prepare for ranks whose micro-batches take different paths. In a plain dense language model, none can."""
    from sweeper.models.structure import expert_blocks

    irregular = not target.causal_lm or target.setup.runs_user_code or _drops_layers(target.model)
    if irregular or expert_blocks(target.model):
        sharded.allow_skipped_weights()
    if irregular:
        sharded.require_lockstep()


def _drops_layers(model: Any) -> bool:
    return any(getattr(module, "layerdrop", 0) for module in model.modules())


def _may_skip_weights(target: Target) -> bool:
    """Whether a backward pass can leave a trainable weight without a gradient, for which DDP would wait in vain.

    Experts and dropped layers do so at times. Whatever text never reaches, such as cross-attention, does so always.
    """
    import torch

    from sweeper.kernels.varlen import BOUNDS, Bounds
    from sweeper.models.structure import expert_blocks
    from sweeper.models.trace import PROBE_TOKENS

    model = target.model
    keywords = target.keywords
    if expert_blocks(model) or _drops_layers(model):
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
