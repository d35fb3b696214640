"""fusion: the loss, the LoRA layers and the optimizer step, each in fewer passes over memory."""

from dataclasses import dataclass
from enum import StrEnum, auto
from functools import partial

from sweeper.errors import Unsupported
from sweeper.options.base import Change, Context, Depth, Destination, Export, Option, Target
from sweeper.options.compile import Compiled


class LoraPath(StrEnum):
    peft = auto()
    uncast = auto()  # PEFT's, without its cast of each input to fp32
    fused = auto()  # and the frozen matmul accumulates onto the adapter's


@dataclass
class Fusion(Option):
    loss: bool = False
    optimizer: bool = False
    lora: LoraPath = LoraPath.peft

    @property
    def of_loss_or_lora(self) -> bool:
        return self.loss or self.lora is not LoraPath.peft

    @property
    def active(self) -> bool:
        return self.of_loss_or_lora or self.optimizer

    @property
    def depth(self) -> Depth:
        return Depth.step if self.loss else Depth.model

    def require_support(self, context: Context) -> None:
        if self.of_loss_or_lora:
            context.require_causal_lm("fusing the loss or LoRA")
            context.require_own_loop("fused loss or LoRA")
        if self.optimizer:
            context.require_autograd("the fused optimizer")

    def export(self, to: Destination) -> Export:
        # axolotl turns its own LoRA kernels on unless told not to, and no cell has checked those.
        kernels = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel") if to.trainer == "axolotl" else ()
        gap = "It has none of sweeper's fused loss and LoRA." if self.of_loss_or_lora else None
        return Export(dict.fromkeys(kernels, False), gap)

    def install(self, target: Target, change: Change) -> None:
        from sweeper.kernels.cross_entropy import plain

        target.fused_optimizer = self.optimizer
        if self.lora is not LoraPath.peft:
            self._install_lora(target, change)
        if self.loss and not target.fused_cross_entropy:
            target.fused_cross_entropy = Compiled(plain) if target.setup.compiled else plain
            kind = "a compiled" if target.setup.compiled else "torch's"
            change.proofs.append(f"loss: the head's gradient is made in the forward pass, with {kind} cross entropy")

    def _install_lora(self, target: Target, change: Change) -> None:
        from sweeper.models import lora

        layers, uncast = lora.plain_layers(target.model), lora.drop_input_casts(target.model)
        if not (layers or self.loss or self.optimizer):
            raise Unsupported("the model has no plain LoRA layer to act on")
        if self.lora is LoraPath.uncast:
            change.proofs.append(f"fusion: {uncast} LoRA layers take their input uncast")
            return
        # The compiler fuses the sum itself, and selective checkpointing keeps matmul results that must not change.
        in_place = not target.setup.compiled and target.setup.checkpointing.name != "selective"
        for layer in layers:
            lora.fuse(layer, in_place)
        count = sum(layer.in_place for layer in layers)
        change.proofs.append(f"fusion: {len(layers)} LoRA layers, of which {count} add in place")
        change.around_probe = partial(lora.finding_siblings, target.model, change.proofs)
