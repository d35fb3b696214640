"""attention: which implementation computes it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from sweeper.errors import Unsupported
from sweeper.records.config.setup import Backend, Dtype, Setup
from sweeper.setups import varlen
from sweeper.setups.batching import BOUNDS, Bounds
from sweeper.setups.precision import compute_dtype
from sweeper.setups.stand_ins import Kernel, StandIns
from sweeper.setups.trace import Trace

ATTEND = "sweeper_attend"  # the keyword under which a model passes `Attention` down to its layers
IN_TRANSFORMERS = {Backend.eager: "eager", Backend.flex: "flex_attention"}
KERNELS: dict[Backend | None, Kernel] = {
    Backend.flash: varlen.flash,
    Backend.cudnn: varlen.cudnn,
    Backend.flash2: partial(varlen.flash_package, "flash_attn"),
    Backend.flash3: partial(varlen.flash_package, "flash_attn_interface"),
}


class Attention:
    """Our kernels act only on batches that bring their bounds. On any other the model computes as it always did."""

    def __init__(self, model: Any, setup: Setup, stand_ins: StandIns) -> None:
        assert setup.attention.backend, "planning fills in the backend"
        self.backend, self.precision, self.stand_ins = setup.attention.backend, setup.precision, stand_ins
        self.by_bounds = self.backend in KERNELS or (setup.packed and self.backend is Backend.sdpa)
        self.calls: Counter[str] = Counter()

        name = IN_TRANSFORMERS.get(self.backend, "sdpa")
        AttentionInterface.register("sdpa", _sdpa)
        try:
            model.set_attn_implementation(name)
        except ValueError as error:
            raise Unsupported(f"this model does not take {self.backend} attention") from error
        if model.config._attn_implementation != name:
            raise Unsupported(f"this model cannot switch to {self.backend} attention")
        if self.by_bounds and getattr(model.config.get_text_config(), "attention_chunk_size", None):
            raise Unsupported("chunked attention needs a mask; try attention=flex")

    @property
    def keywords(self) -> dict[str, Any]:
        """For the model's forward pass."""
        if self.backend is Backend.flex:  # under 128 tokens it would take its decoding kernel, which may not compile
            return {"kernel_options": {"BACKEND": "TRITON"}}
        return {ATTEND: self} if self.by_bounds else {}

    @contextmanager
    def traceable(self, model: Any) -> Iterator[None]:
        """Flex compiles itself, which fails under a trace, so eager stands in there."""
        if self.backend is not Backend.flex:
            yield
            return
        model.set_attn_implementation("eager")
        yield
        model.set_attn_implementation("flex_attention")

    def prove(self, trace: Trace, patched: bool) -> str:
        """`trace` is of one forward pass. A user's patch may bring attention of its own."""
        sdpa = trace.calls["scaled_dot_product_attention"]
        if self.by_bounds:
            if not (self.calls or patched):
                raise Unsupported("the model does not pass keywords down to its attention; try attention=eager")
            return f"attention: {self.calls.total()} calls of {', '.join(self.calls)} in a forward pass"
        if self.backend is Backend.flex:
            return "attention: the model took transformers' flex_attention"
        if not patched and bool(sdpa) != (self.backend is Backend.sdpa):
            raise Unsupported(f"attention is set to {self.backend}, but the model called sdpa {sdpa} times")
        return f"attention: {self.backend}, with {sdpa} calls of sdpa in a forward pass"

    def prove_cudnn(self) -> list[str]:
        """Call after a real step: the probe is too short for cuDNN."""
        if self.backend is not Backend.cudnn or self.precision.dtype is Dtype.fp32:
            return []
        if not (taken := self.calls["sequences taken by cuDNN"]):
            needs = f"{varlen.CUDNN_SHORTEST:,} tokens or more, without a window or dropout"
            raise Unsupported(f"cuDNN takes sequences of {needs}, and there were none; try attention=flash")
        return [f"attention: cuDNN took {taken} sequences, and flash the shorter ones"]

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # or each new set of lengths would compile again
    def attend(self, bounds: Bounds, heads: list[torch.Tensor], options: dict[str, Any]) -> torch.Tensor:
        rows, _, length, size = heads[0].shape
        window, cap = options.get("sliding_window"), options.get("softcap")
        call = varlen.Call(bounds, options.get("scaling") or size**-0.5, window, cap, options.get("dropout") or 0.0)
        if options.get("s_aux") is not None or options.get("position_bias") is not None:
            raise Unsupported(f"{self.backend} takes no attention sinks or biases here; try attention=eager")
        flat = [part.transpose(1, 2).flatten(0, 1).to(compute_dtype(self.precision)) for part in heads]
        if self.backend is Backend.sdpa or self.precision.dtype is Dtype.fp32:
            self.calls["sdpa, a sequence at a time"] += 1
            return varlen.plain(call, *flat).unflatten(0, (rows, length))
        self.calls[self.backend] += 1
        if self.backend is Backend.cudnn and (taken := varlen.count_for_cudnn(call)):
            self.calls["sequences taken by cuDNN"] += taken
        name = f"{self.backend} attention" + (f" in a window of {window}" if window else "")
        output = self.stand_ins.run(name, partial(KERNELS[self.backend], call), partial(varlen.plain, call), *flat)
        return output.unflatten(0, (rows, length))


def _sdpa(module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Without bounds, transformers' own but for one case: torch's fused fp32 kernel takes no grouped heads, and the
    fallback holds every score, which is 12 GB a copy for 32 heads and 10,000 tokens.
    """
    if ATTEND in kwargs:
        return kwargs[ATTEND].attend(kwargs[BOUNDS], [query, key, value], kwargs), None
    mask = args[0] if args else kwargs.get("attention_mask")
    if query.is_cuda and value.dtype is torch.float32 and mask is None:
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    return sdpa_attention_forward(module, query, key, value, *args, **kwargs)
