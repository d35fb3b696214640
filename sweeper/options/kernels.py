"""kernels: replacements for the model's own layers, from Liger, from fla, or from the user's patch."""

import sys
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import Any, Self

from sweeper.errors import Unsupported
from sweeper.options.base import Bound, Change, Context, Depth, Destination, Export, Option, Target, sentences
from sweeper.options.precision import Dtype


class LigerKernel(StrEnum):
    rms_norm = auto()
    swiglu = auto()
    rope = auto()
    cross_entropy = auto()  # inside the fused loss


@dataclass
class Kernels(Option):
    export_covers = ("liger", "fla", "patch")
    relieves = (Bound.memory, Bound.launches)

    liger: list[LigerKernel] = field(default_factory=list)
    fla: bool | None = None  # null: on for a gated delta network on a GPU, where fla is installed
    patch: str | None = None

    @property
    def active(self) -> bool:
        return bool(self.liger or self.fla or self.patch)

    @property
    def depth(self) -> Depth:
        return Depth.step if LigerKernel.cross_entropy in self.liger else Depth.model

    @property
    def user_code(self) -> list[str]:
        return [self.patch] if self.patch else []

    @property
    def liger_switches(self) -> dict[str, bool]:
        """Liger's keywords. Most default to true, so each has to be switched off by name."""
        switches = {name: name in self.liger for name in ("rms_norm", "swiglu", "rope")}
        switches |= {"geglu": switches["swiglu"], "layer_norm": False, "cross_entropy": False}
        return switches | {"fused_linear_cross_entropy": LigerKernel.cross_entropy in self.liger}

    def resolve(self, context: Context) -> Self:
        usable = context.on_gpu and context.model.linear_attention and "fla-core" in context.machine.versions
        return replace(self, fla=usable if self.fla is None else self.fla)

    def replacing(self, previous: Self) -> Self:
        return replace(self, patch=self.patch or previous.patch)  # the search never trades a user's patch away

    def require_support(self, context: Context) -> None:
        if self.liger:
            context.require_causal_lm("Liger")
            context.require_gpu("Liger", "liger_kernel")
        if LigerKernel.cross_entropy in self.liger and context.setup.precision.dtype is Dtype.fp16:
            raise Unsupported("Liger takes the loss's gradient before fp16's loss scale is applied; try kernels=liger")
        if self.fla:
            if not context.model.linear_attention:
                raise Unsupported("fla has nothing to act on: the model has no gated delta network")
            context.require_gpu("fla", "fla")

    def lesser_forms(self) -> list[Self]:
        of_layers: list[LigerKernel] = [kernel for kernel in self.liger if kernel is not LigerKernel.cross_entropy]
        forms = replace(self, liger=of_layers), replace(self, liger=[], fla=False)
        return [form for form in forms if form.active]

    def twin(self) -> Self:
        return replace(self, fla=False)  # its kernels have no exact fp32 form

    def export(self, to: Destination) -> Export:
        switches = self.liger_switches
        key = "enable_liger_kernel" if to.trainer == "llamafactory" else "use_liger_kernel"
        export = Export({key: bool(self.liger)})
        if to.trainer == "axolotl":
            names = {"glu_activation" if name == "swiglu" else name: on for name, on in switches.items()}
            liger: dict[str, Any] = {f"liger_{name}": on for name, on in names.items() if name != "geglu"}
            export.settings = {"plugins": ["axolotl.integrations.liger.LigerPlugin"], **liger} if self.liger else {}
        elif self.liger and to.trainer != "llamafactory":
            always_fused = {"fused_linear_cross_entropy": False} if to.trainer == "trl" else {}  # by TRL's own loss
            export.settings["liger_kernel_config"] = switches | always_fused
        all_or_nothing = to.trainer == "llamafactory" and self.liger and set(self.liger) != set(LigerKernel)
        own_loss = to.trainer == "trl" and LigerKernel.cross_entropy in self.liger
        export.gap = sentences(
            all_or_nothing and "Liger is all or nothing there, so kernels that the winner lacks come on too.",
            own_loss and "Its own fused loss takes the place of Liger's cross entropy.",
            self.fla and "It has no setting for fla: transformers takes fla's delta rule if that package is installed.",
            self.patch and f"It cannot apply {self.patch}: call that on the model before adapters are added.",
        )
        return export

    def before_import(self) -> None:
        """Hide the kernel packages that were not chosen: transformers uses them merely because they are installed."""
        for package in ("causal_conv1d", "mamba_ssm", *(() if self.fla else ("fla",))):
            sys.modules[package] = None  # type: ignore[assignment]

    def install(self, target: Target, change: Change) -> None:
        from sweeper.models import liger, structure
        from sweeper.options.patch import install_patch

        structure.drop_hub_kernels(target.model)
        if self.fla:
            change.proofs.append(f"kernels: linear attention runs through fla's {_install_fla(target)}")
        if self.liger:
            switches = self.liger_switches | {"fused_linear_cross_entropy": False}
            change.proofs.append(liger.apply(target.model, switches, target.setup.compiled, _left_to_fusion(target)))
        if LigerKernel.cross_entropy in self.liger:
            from liger_kernel.transformers import LigerCrossEntropyLoss
            from torch import float32

            target.fused_cross_entropy = LigerCrossEntropyLoss(reduction="none", loss_dtype=float32, in_place=True)
            change.proofs.append("loss: the head's gradient is made in the forward pass, with Liger's cross entropy")
        if self.patch and not target.patched:
            install_patch(self.patch, target, change)


def _left_to_fusion(target: Target) -> set[Any]:
    """The experts that our kernels will take. A probe before that would spend minutes on autotuning Liger's."""
    if not target.setup.fusion.triton:
        return set()
    from sweeper.models.fused_layers import Experts

    return set(filter(Experts.recognises, target.model.modules()))


def _install_fla(target: Target) -> str:
    """Returns the kernels that are used."""
    from sweeper.models import recurrent

    recurrent.respect_bounds(target.model, with_fla=target.checks)
    if not target.setup.packed:  # this much is what installing fla gives a user of transformers
        return "delta rule"
    if target.setup.compiled:  # the compiler fuses the norm itself, and would have to break its graph for fla's
        return "delta rule and its convolution"
    return f"delta rule, its convolution and {recurrent.fuse_gated_norms(target.model, target.checks)} gated norms"
