"""precision: the dtypes of weights and of arithmetic."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from typing import Any, Self

from sweeper.config import AdapterKind
from sweeper.errors import Unsupported
from sweeper.options.base import Change, Context, Destination, Export, Option, Target, sentences
from sweeper.options.view import SetupView

FP8_ALIGNMENT = 16  # of both dimensions of a weight
Dtype = StrEnum("Dtype", "fp32 bf16 fp16")
TORCH_NAMES: dict[Dtype | None, str] = {Dtype.fp32: "float32", Dtype.bf16: "bfloat16", Dtype.fp16: "float16"}


@dataclass
class Precision(Option):
    named_by = "dtype"
    export_covers = ("dtype", "pure", "tf32", "fp8", "copies", "autocast")

    dtype: Dtype | None = None  # of frozen weights and of autocast
    pure: bool = False  # trainable weights take that dtype too, and autocast is off
    tf32: bool = False
    fp8: bool = False  # the layers' matmuls, through torchao
    copies: bool = True  # a user's frozen fp32 weights get 16-bit copies; without, autocast casts them on each use
    autocast: bool = True  # without it, a user's weights compute in the dtypes that they have

    @property
    def mixed(self) -> bool:
        """Whether the model runs under autocast."""
        return self.dtype is not Dtype.fp32 and self.autocast and not self.pure

    @property
    def keeps_wide_weights(self) -> bool:
        """Whether trainable fp32 weights multiply in fp32, beside frozen ones in 16 bits."""
        return self.dtype is not Dtype.fp32 and not (self.autocast or self.pure)

    @property
    def exact(self) -> bool:
        return self.dtype is Dtype.fp32 and not self.tf32

    @property
    def torch_dtype(self) -> Any:
        import torch

        return getattr(torch, TORCH_NAMES[self.dtype])

    @property
    def training_arguments(self) -> dict[str, bool]:
        """The precision as training arguments, false values too.

        Defaults differ between trainers, and `torch_compile` turns TF32 on unless told not to.
        """
        return {name: self.dtype == name and self.mixed for name in ("bf16", "fp16")} | {"tf32": self.tf32}

    def resolve(self, context: Context) -> Self:
        narrow = Dtype.fp16 if context.machine.before_ampere else Dtype.bf16
        return replace(self, dtype=self.dtype or (narrow if context.on_gpu else Dtype.fp32))

    def replacing(self, previous: Self) -> Self:
        """A move that names no dtype only drops the copies."""
        return self if self.dtype else replace(previous, copies=self.copies)

    def as_run(self, setup: SetupView, step_tokens: int, longest: int) -> Self:
        return replace(self, copies=True)  # sweeper's own loop casts its weights, and so has nothing to copy

    def require_support(self, context: Context) -> None:
        if self.tf32:
            context.require_gpu("TF32")
        if self.fp8:
            context.require_causal_lm("fp8")
            context.require_own_loop("fp8")
            context.require_gpu("fp8", "torchao")
            if context.workload.quantization.active:
                raise Unsupported("torchao's fp8 layers cannot read 4-bit weights")
        if self.dtype is Dtype.fp16 and self.pure and self.autocast:
            raise Unsupported("pure fp16 has no fp32 gradients for loss scaling to work on")

    def twin(self) -> Self:
        return type(self)(Dtype.fp32)

    def export(self, to: Destination) -> Export:
        pure = {"axolotl": {"bfloat16": self.pure}, "llamafactory": {"pure_bf16": self.pure}}.get(to.trainer, {})
        full = to.workload.adapter.kind is AdapterKind.full
        stored = Dtype.fp32 if full and not self.pure else self.dtype
        fp8 = self.fp8 and f"It lacks the fp8 recipe that was measured, so {self.dtype} is written."
        gap = sentences(fp8, self._dtype_gap(to.trainer, full))
        return Export(self.training_arguments | pure, gap, loading={"dtype": TORCH_NAMES[stored]})

    def _dtype_gap(self, trainer: str, full: bool) -> str | None:
        """How that trainer's weights would differ from the winner's, whatever its settings."""
        if self.dtype is Dtype.fp32:
            narrows = trainer == "llamafactory" and not full
            return "On a GPU, it loads the frozen weights in 16 bits." if narrows else None
        if trainer == "axolotl" and full and not self.pure:
            return f"It loads the trainable weights in {self.dtype} too, where the winner keeps them in fp32."
        if trainer == "axolotl" and self.pure:
            return "It keeps autocast on."
        if trainer != "llamafactory" and self.pure and not full:
            return "PEFT makes adapters in fp32, unless get_peft_model is given autocast_adapter_dtype=False."
        return None

    def install(self, target: Target, change: Change) -> None:
        import torch

        from sweeper.kernels import card
        from sweeper.models import quantized
        from sweeper.models.upcasting import upcast_narrow_weights

        device = target.device.type
        if device == "cuda" and (self.dtype is Dtype.fp32 or self.tf32):
            matmul = torch.backends.cuda.matmul
            cudnn = torch.backends.cudnn
            # Reading allow_tf32 raises once anyone, such as transformers, has set fp32_precision.
            for owner, was in ((matmul, matmul.fp32_precision), (cudnn, cudnn.conv.fp32_precision)):  # type: ignore[attr-defined]
                change.on_undo(setattr, owner, "allow_tf32", was == "tf32")
                owner.allow_tf32 = self.tf32  # type: ignore[union-attr]
        # A script that asks for bf16 gets it emulated, with a setup as without one.
        needs_bf16 = device == "cuda" and self.dtype is Dtype.bf16 and target.timed and target.owns_weights
        if needs_bf16 and card.of(target.device).before_ampere:
            raise Unsupported("this GPU has no bf16 arithmetic; try precision=fp16 baseline.precision=fp16")

        if target.owns_weights:
            change.on_undo(_restore_dtypes, {weight: weight.dtype for weight in target.model.parameters()})
            self._cast(target, frozen_too=not target.upcast_frozen)
        elif self.dtype is Dtype.fp32:
            upcast_narrow_weights(target.model)
        if self.autocast:
            change.on_undo(quantized.compute_in(target.model, self.torch_dtype))
        # In full fine-tuning, autocast's cache would be a second copy of the model, even with every layer checkpointed.
        target.caches_casts = not (target.causal_lm and _mostly_trains(target.model))
        dtype = self.torch_dtype if self.mixed else None
        target.autocast = partial(torch.autocast, device, dtype, self.mixed, cache_enabled=target.caches_casts)
        target.scaler = torch.amp.GradScaler(device, enabled=self.dtype is Dtype.fp16)
        if self.autocast and (layers := quantized.layers_of(target.model)):
            change.proofs.append(f"precision: {len(layers)} layers of 4 bits are dequantised to {self.dtype}")
        if self.fp8:
            change.proofs.append(f"precision: {_convert_to_fp8(target.layers)} linear layers compute in fp8")
        if target.probes_precision:
            change.around_probe = partial(self._probing, target, change.proofs)

    def before_import(self) -> None:
        if self.exact:
            os.environ["TRITON_F32_DEFAULT"] = "ieee"  # Triton's dot uses TF32 unless told otherwise

    def weight_dtypes(self, model: Any, device: Any, keep_trainable: bool = False) -> dict[Any, Any]:
        """The dtype that each floating-point weight has under this precision.

        With `keep_trainable`, trainable weights that are already in its 16-bit dtype stay in that.
        """
        import torch

        from sweeper.models.quantized import is_castable

        keep_fp32 = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
        if device.type == "cpu" and not self.pure:  # its autocast does not cast these to suit an fp32 input
            keep_fp32 += [f"{name}." for name, each in model.named_modules() if isinstance(each, torch.nn.LayerNorm)]
        dtypes = {}
        for name, weight in model.named_parameters():
            narrow = self.pure or (keep_trainable and weight.dtype is self.torch_dtype)
            in_fp32 = (weight.requires_grad and not narrow) or any(part in name for part in keep_fp32)
            if is_castable(weight):
                dtypes[weight] = torch.float32 if in_fp32 else self.torch_dtype
        return dtypes

    def _cast(self, target: Target, frozen_too: bool) -> None:
        """Cast each weight as it moves to the device. `model.to` would round buffers too, such as RoPE's."""
        from sweeper.models.upcasting import upcast_on_use

        device = None if target.placed else target.device
        dtypes = self.weight_dtypes(target.model, target.device, target.keep_trainable)
        for weight in target.model.parameters():
            if frozen_too or weight.requires_grad:
                weight.data = weight.data.to(device, dtypes.get(weight))
        for buffer in target.model.buffers():
            buffer.data = buffer.data.to(device)
        if target.upcast_frozen:
            upcast_on_use(target.model, target.device)

    @contextmanager
    def _probing(self, target: Target, proofs: list[str]) -> Iterator[None]:
        if target.owns_weights:
            self._cast(target, frozen_too=False)  # adapters, and whatever a patch brought
        yield
        counts = target.trace.matmul_dtypes
        if not counts[self.torch_dtype] and not self.exact:
            raise Unsupported(f"no matmul was computed in {self.dtype}")
        if self.tf32 and not _rounds_to_tf32(target.device):
            raise Unsupported("this GPU does not compute in TF32")
        if self.exact and _rounds_to_tf32(target.device):
            raise Unsupported("fp32 matmuls are rounded to TF32 here; is NVIDIA_TF32_OVERRIDE set?")
        name = "TF32" if self.tf32 else self.dtype
        proofs.append(f"precision: {counts[self.torch_dtype]} of {counts.total()} matmuls ran in {name}")


def _mostly_trains(model: Any) -> bool:
    return sum(weight.numel() * (1 if weight.requires_grad else -1) for weight in model.parameters()) > 0


def _restore_dtypes(dtypes: dict[Any, Any]) -> None:
    for weight, dtype in dtypes.items():
        weight.data = weight.data.to(dtype)
        weight.grad = None if weight.grad is None else weight.grad.to(dtype)


def _rounds_to_tf32(device: Any) -> bool:
    import torch

    nearly_one = torch.full((256, 256), 1 + 2**-14, device=device)  # TF32's 10 bits of mantissa round this to 1
    return bool((nearly_one @ torch.eye(256, device=device) == 1).all())


def _convert_to_fp8(layers: list[Any]) -> int:
    """Turn the layers' Linear modules into torchao's, in place so that adapters stay attached. Returns their number."""
    import torch
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    from sweeper.kernels import card
    from sweeper.models.structure import is_router

    if not card.of().has_fp8:
        raise Unsupported("this GPU has no fp8 arithmetic")
    modules = [module for layer in layers for name, module in layer.named_modules() if "lora_" not in name]
    linear = [module for module in modules if isinstance(module, torch.nn.Linear) and not is_router(module)]
    aligned = [module for module in linear if not any(size % FP8_ALIGNMENT for size in module.weight.shape)]
    if not aligned:
        raise Unsupported(f"no linear layer has dimensions that are multiples of {FP8_ALIGNMENT}")
    config = replace(Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp"), pad_inner_dim=True)
    for module in aligned:
        vars(module).update(vars(Float8Linear.from_float(module, config)) | vars(module))
        module.__class__ = Float8Linear
    return len(aligned)
