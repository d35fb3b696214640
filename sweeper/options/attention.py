"""attention: which implementation computes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import partial
from typing import Any, Self

from sweeper.config import Check
from sweeper.errors import Unsupported
from sweeper.kernels import CUDNN_SHORTEST
from sweeper.options.base import Bound, Change, Context, Destination, Export, Option, Target
from sweeper.options.compile import require_graphs, strictly
from sweeper.options.precision import Dtype


class Backend(StrEnum):
    sdpa = auto()
    eager = auto()
    flash = auto()
    cudnn = auto()
    triton = auto()
    flex = auto()
    flash2 = auto()  # the flash-attn packages
    flash3 = auto()


Names = dict[Backend | None, str]
PACKAGES: Names = {Backend.flash2: "flash_attn", Backend.flash3: "flash_attn_interface"}
LIKE_FLASH = Backend.flash, Backend.cudnn, Backend.triton  # they compute what sdpa does, and need what flash needs
VARLEN_KERNELS = (*LIKE_FLASH, *PACKAGES)  # they have no fp32 form
CUDNN_TAKES = f"cuDNN takes sequences of {CUDNN_SHORTEST:,} tokens or more"
IN_TRANSFORMERS: Names = {
    Backend.sdpa: "sdpa",
    Backend.eager: "eager",
    Backend.flex: "flex_attention",
    Backend.flash2: "flash_attention_2",
    Backend.flash3: "flash_attention_3",
}
IN_LLAMAFACTORY: Names = {
    Backend.sdpa: "sdpa",
    Backend.eager: "disabled",
    Backend.flash2: "fa2",
}  # fa3 runs only gpt-oss


@dataclass
class Attention(Option):
    named_by = "backend"
    export_covers = ("backend",)
    relieves = (Bound.matmuls,)

    backend: Backend | None = None

    def resolve(self, context: Context) -> Self:
        # For packed batches on a GPU, sdpa would plan a kernel for every new length of example.
        flash = context.setup.packed and context.on_gpu and context.setup.precision.dtype is not Dtype.fp32
        flash = flash and not _why_no_flash(context)
        default = Backend.eager if not context.model.takes_sdpa else Backend.flash if flash else Backend.sdpa
        return replace(self, backend=self.backend or default)

    def require_support(self, context: Context) -> None:
        backend = self.backend
        if backend is not Backend.sdpa:
            context.require_causal_lm("the choice of attention")
        if backend in VARLEN_KERNELS:
            context.require_own_loop(f"{backend} attention")
        if backend in (Backend.sdpa, *LIKE_FLASH) and not context.model.takes_sdpa:
            raise Unsupported(f"{backend} cannot compute this model's attention")
        if backend in (*VARLEN_KERNELS, Backend.flex):
            context.require_gpu(f"{backend} attention", {Backend.triton: "triton", **PACKAGES}.get(backend))
        if backend in (*LIKE_FLASH, Backend.flash2) and (why := _why_no_flash(context)):
            raise Unsupported(f"{backend} attention needs {why}; try attention=sdpa")
        if backend is Backend.cudnn and context.setup.deterministic:
            raise Unsupported("cuDNN attention is not deterministic; try attention=flash")
        if backend is Backend.cudnn and context.longest and context.longest < CUDNN_SHORTEST:
            raise Unsupported(f"{CUDNN_TAKES}, and the longest has {context.longest:,}; try attention=triton or flash")
        # A twin runs the reference implementation in the kernel's place. Any other cell would be misnamed if it did.
        if backend in VARLEN_KERNELS and context.setup.precision.dtype is Dtype.fp32 and not context.is_twin:
            raise Unsupported(f"{backend} attention has no fp32 form")

    def lesser_forms(self) -> list[Self]:
        return [replace(self, backend=backend) for backend in (Backend.flash, Backend.sdpa, Backend.eager)]

    def export(self, to: Destination) -> Export:
        names = IN_LLAMAFACTORY if to.trainer == "llamafactory" else IN_TRANSFORMERS
        # axolotl packs only with a flash-attn package. It refuses torch's own flash attention, which it has a name for.
        needs_package = to.trainer == "axolotl" and to.setup.packed
        name = names.get(self.backend, IN_TRANSFORMERS[Backend.flash2] if needs_package else "sdpa")
        key = {"axolotl": "attn_implementation", "llamafactory": "flash_attn"}.get(to.trainer)
        export = Export({key: name} if key else {}, loading={"attn_implementation": name})
        if self.backend not in names:
            export.gap = f"It cannot run {self.backend} attention, so {name} is written."
            export.gap += " That needs the flash-attn package." * needs_package
        if to.trainer == "trl" and to.setup.packed and name in ("sdpa", "eager"):
            export.remarks.append(f"With {name}, padding_free attends under a mask of tokens x tokens, which is slow.")
        return export

    def install(self, target: Target, change: Change) -> None:
        if not target.causal_lm:
            return
        from sweeper.models import attention, structure, vision

        model = target.model
        dtype = target.setup.precision.torch_dtype
        by_bounds = self.backend in VARLEN_KERNELS or (target.setup.packed and self.backend is Backend.sdpa)
        name = "sdpa" if by_bounds else IN_TRANSFORMERS[self.backend]
        ungrouped = attention.lacks_flash(target.device, dtype)
        if name == "sdpa" and (by_bounds or ungrouped) and model._can_set_attn_implementation():
            name = attention.UNGROUPED if ungrouped else attention.IMPLEMENTATION
        try:
            model.set_attn_implementation(name)
        except ValueError as error:
            raise Unsupported(f"this model does not take {self.backend} attention") from error
        if model.config._attn_implementation != name:
            raise Unsupported(f"this model cannot switch to {self.backend} attention")

        if self.backend is Backend.flex:
            # Under 128 tokens it would take its decoding kernel, which may not compile.
            target.keywords = {"kernel_options": {"BACKEND": "TRITON"}}
            for layer in [] if target.setup.compiled else target.layers:
                layer.forward = partial(strictly, layer.forward)
            change.around_probe = partial(_probing_flex, model, change)
            return
        varlen = None
        if by_bounds:
            needs_one_call = target.setup.graphs.active or attention.lacks_flash(target.device, dtype)
            kernel = attention.EFFICIENT if self.backend is Backend.sdpa and needs_one_call else str(self.backend)
            varlen = attention.Varlen(kernel, dtype, target.checks, _read_windows(target))
            target.keywords = {attention.VARLEN: varlen}
            target.attends_by_bounds = True
            if structure.has_other_towers(model):
                change.proofs += vision.speed_up_towers(model, dtype, target.device, Check.stand_in_tolerance)
        if self.backend is Backend.cudnn and dtype.itemsize == 2:
            change.prove_step = partial(_prove_cudnn, varlen)  # the probe is too short for cuDNN
        change.around_probe = partial(self._probing, target, varlen, change.proofs)

    @contextmanager
    def _probing(self, target: Target, varlen: Any, proofs: list[str]) -> Iterator[None]:
        yield
        patched = target.setup.kernels.patch  # it may bring attention of its own
        sdpa = target.trace.calls["scaled_dot_product_attention"]
        if not (varlen or patched) and bool(sdpa) != (self.backend is Backend.sdpa):
            raise Unsupported(f"attention is set to {self.backend}, but the model called sdpa {sdpa} times")
        ran = f"{varlen.calls.total()} calls of {', '.join(varlen.calls)}" if varlen else None
        proofs.append(f"attention: {ran or f'{self.backend}, with {sdpa} calls of sdpa'} in a forward pass")


def _why_no_flash(context: Context) -> str | None:
    """What flash attention needs and lacks there. The cell asks torch too, since a login node sees no GPU."""
    if context.machine.before_ampere:
        return "an Ampere GPU or a later one"
    return None if context.model.takes_flash else "keys and values of one size, a multiple of 8 and at most 256"


def _read_windows(target: Target) -> Any:
    from sweeper.models.masks import read_windows

    with target.autocast():
        windows = read_windows(target.model, target.device) if target.model._can_set_attn_implementation() else {}
    if not (windows or target.setup.kernels.patch):  # a patch may bring attention of its own
        raise Unsupported("the model does not pass keywords down to its attention; try batching=padded attention=eager")
    return windows


@contextmanager
def _probing_flex(model: Any, change: Change) -> Iterator[None]:
    """Probe with eager attention: flex compiles itself, which fails under the probe's trace."""
    model.set_attn_implementation("eager")
    yield
    model.set_attn_implementation("flex_attention")
    change.proofs.append("attention: the model took transformers' flex_attention")
    require_graphs("flex attention", change)  # uncompiled, it would hold every score


def _prove_cudnn(varlen: Any) -> list[str]:
    if not varlen.cudnn_sequences:
        raise Unsupported(f"{CUDNN_TAKES}, without a window or dropout, and there were none; try attention=flash")
    return [f"attention: cuDNN took {varlen.cudnn_sequences} sequences, of {CUDNN_SHORTEST:,} tokens or more"]
