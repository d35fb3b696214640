"""fusion: the loss, the LoRA layers, the optimizer step and the layers' parts, in fewer passes over memory."""

from collections import Counter
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import partial
from typing import Annotated, Any, Self

from msgspec import Meta

from sweeper.config import AdapterKind, Check
from sweeper.errors import Unsupported
from sweeper.options.base import Change, Context, Depth, Destination, Export, Option, Target, sentences
from sweeper.options.compile import Compiled


class LoraPath(StrEnum):
    peft = auto()
    uncast = auto()  # PEFT's, without its cast of each input to fp32
    fused = auto()  # and the frozen matmul accumulates onto the adapter's


@dataclass
class Fusion(Option):
    export_covers = ("loss", "optimizer", "lora", "triton", "casts")

    loss: bool = False
    optimizer: bool = False
    lora: LoraPath = LoraPath.peft
    triton: bool = False  # our own kernels: in the layers' parts that they fit, and in the fused loss and LoRA
    casts: bool = False  # a trainable matrix is cast for each matmul, so that no 16-bit copy of it is kept
    channels_last: bool = False  # convolutions take their inputs in the layout that cuDNN computes in
    dequantised: Annotated[int, Meta(ge=0)] = 0  # so many layers keep their 4-bit weights in 16 bits too

    @property
    def of_loss_or_lora(self) -> bool:
        return self.loss or self.triton or self.lora is not LoraPath.peft

    @property
    def active(self) -> bool:
        return self.of_loss_or_lora or self.optimizer or self.casts or self.channels_last

    @property
    def depth(self) -> Depth:
        return Depth.step if self.loss else Depth.model

    def require_support(self, context: Context) -> None:
        if self.of_loss_or_lora:
            context.require_causal_lm("fusing the loss or LoRA")
            context.require_own_loop("fused loss or LoRA")
        if self.casts:
            context.require_own_loop("fused casts")
        if self.optimizer:
            context.require_autograd("the fused optimizer")
        if self.channels_last and not context.model.has_feature_maps:
            raise Unsupported("the model has no 2-D convolution to act on")
        if self.dequantised and not (self.triton and self.lora is LoraPath.fused):
            raise Unsupported("only fusion=triton can keep layers dequantised")
        if self.triton:
            context.require_gpu("fusion=triton", "triton")
            if context.setup.compiled or context.setup.checkpointing.name == "selective":
                raise Unsupported("neither compile nor selective checkpointing can see into our Triton kernels")

    def lesser_forms(self) -> list[Self]:
        in_torch = replace(self, triton=False, dequantised=0)
        return [replace(self, loss=False), in_torch, replace(in_torch, loss=False)]

    def replacing(self, previous: Self) -> Self:
        """A move to channels-last keeps the other fusions."""
        return replace(previous, channels_last=True) if self == Fusion(channels_last=True) else self

    def twin(self) -> Self:
        """The kept matrices are the same to the bit, and would take twice the memory in fp32.

        Another layout rounds otherwise. That flips a few ReLUs, which moves a gradient by more than a twin's may.
        """
        return replace(self, dequantised=0, channels_last=False)

    def export(self, to: Destination) -> Export:
        # axolotl turns its own LoRA kernels on unless told not to, and no cell has checked those.
        kernels = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel") if to.trainer == "axolotl" else ()
        parts = {"fused loss": self.loss, f"{self.lora} LoRA": self.lora is not LoraPath.peft}
        parts["uncopied weights"] = self.casts and to.workload.adapter.kind is AdapterKind.full
        lacking = [name for name, on in (parts | {"Triton kernels": self.triton}).items() if on]
        gap = sentences(
            lacking and f"It lacks sweeper's {' and '.join(lacking)}.",
            self.optimizer and "The optimizer is not written: the fused AdamW is its default, adamw_torch_fused.",
        )
        return Export(dict.fromkeys(kernels, False), gap)

    def install(self, target: Target, change: Change) -> None:
        from sweeper.kernels.cross_entropy import in_fp64, plain

        target.fused_optimizer = self.optimizer
        if self.lora is not LoraPath.peft:
            self._install_lora(target, change)
        if self.casts:
            self._install_casts(target, change)
        if self.channels_last:
            from sweeper.models.channels_last import compute_channels_last

            change.proofs.append(f"fusion: {compute_channels_last(target.model)} convolutions compute channels-last")
        if self.triton:
            self._install_triton(target, change)
        if self.loss and not target.fused_cross_entropy:
            to_compile = plain if target.device.type == "cuda" else in_fp64
            target.fused_cross_entropy = Compiled(to_compile) if target.setup.compiled else plain
            kind = "a compiled" if target.setup.compiled else "torch's"
            change.proofs.append(f"loss: the head's gradient is made in the forward pass, with {kind} cross entropy")

    def _install_lora(self, target: Target, change: Change) -> None:
        from sweeper.models import lora, structure

        layers = lora.plain_layers(target.model)
        uncast = lora.drop_input_casts(target.model)
        if not (layers or self.loss or self.optimizer or self.triton):
            raise Unsupported("the model has no plain LoRA layer to act on")
        if self.lora is LoraPath.uncast:
            change.proofs.append(f"fusion: {uncast} LoRA layers take their input uncast")
            return
        # The compiler fuses the sum itself, and selective checkpointing keeps matmul results that must not change.
        in_place = not target.setup.compiled and target.setup.checkpointing.name != "selective"
        for layer in layers:
            lora.fuse(layer, in_place, self._projection)
        count = sum(layer.in_place for layer in layers)
        change.proofs.append(f"fusion: {len(layers)} LoRA layers, of which {count} add in place")
        if structure.reads_tokens(target.model):  # no other model can be probed
            change.around_probe = partial(lora.finding_siblings, target.model, change.proofs)

    def _install_casts(self, target: Target, change: Change) -> None:
        from sweeper.models.recasting import recast_on_use

        count = recast_on_use(target.model)
        if count:
            change.proofs.append(f"fusion: {count} trainable matrices are cast for each matmul, and no cast is kept")
        elif not (self.of_loss_or_lora or self.optimizer):
            raise Unsupported("the model has no trainable linear layer in fp32 to act on")

    @property
    def _projection(self) -> Any:
        if not self.triton:
            from sweeper.kernels.lora import Projection

            return Projection
        from sweeper.kernels.triton.dropout import HashedProjection

        return HashedProjection

    def _install_triton(self, target: Target, change: Change) -> None:
        import torch

        from sweeper.kernels.triton import cross_entropy
        from sweeper.models import fused_layers

        devices = {weight.device for weight in target.model.parameters() if weight.is_cuda}
        if any(device.index != torch.cuda.current_device() for device in devices):
            raise Unsupported("Triton launches on the current GPU, and some of the model is on another")
        calls = fused_layers.install(target.model)
        change.prove_step = partial(_prove_calls, calls)
        if calls:
            change.proofs.append(f"fusion: Triton kernels for {'; '.join(calls)}")
        if self.loss:
            target.fused_cross_entropy = cross_entropy.per_token
            target.token_metrics = cross_entropy.token_metrics
            change.proofs.append("loss: the head's gradient is made in the forward pass, with our cross entropy")
        elif not calls:
            raise Unsupported("no part of this model computes as our Triton kernels do; try fusion=all")
        if self.lora is LoraPath.fused:
            change.proofs += _prove_dropout(target)
        if self.dequantised:
            self._keep_dequantised(target, change)

    def _keep_dequantised(self, target: Target, change: Change) -> None:
        from sweeper.kernels.frozen import KEPT, Kept
        from sweeper.models import quantized

        layers = target.layers[-self.dequantised :]
        states = [quantized.weight_of(each).state for layer in layers for each in quantized.layers_of(layer)]
        if not states:
            raise Unsupported("the model has no 4-bit layer to keep dequantised")
        kept = [Kept() for _ in states]
        for state, each in zip(states, kept, strict=True):
            setattr(state, KEPT, each)
            change.on_undo(delattr, state, KEPT)

        def release() -> None:
            for each in kept:
                each.matrix = each.checksums = None

        change.release = release
        target.kept_bytes = lambda: sum(each.matrix.nbytes for each in kept if each.matrix is not None)
        change.proofs.append(f"fusion: {len(states)} matrices of {len(layers)} layers stay dequantised")


def _prove_calls(calls: Counter[str]) -> list[str]:
    return [f"fusion: {count} calls of {name}" for name, count in calls.items()]


def _prove_dropout(target: Target) -> list[str]:
    """Compare the kernels that draw LoRA's dropout with their plain forms, since the checked steps switch it off."""
    from sweeper.kernels.triton import mlp
    from sweeper.models import lora

    proofs = []
    for rank, rate in sorted(lora.dropout_settings(target.model)):
        error = mlp.dropout_error(min(rank, mlp.LARGEST_RANK), rate, target.setup.precision.torch_dtype, target.device)
        if error > Check.stand_in_tolerance:
            raise Unsupported(f"under dropout, our LoRA kernels are off by {error:.2g} here; try fusion=all")
        proofs.append(
            f"fusion: LoRA's dropout of {rate:g} runs inside the kernels, within {error:.1g} of its plain form"
        )
    return proofs
