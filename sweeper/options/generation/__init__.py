"""generation: how a trainer such as GRPO's samples its answers during a step."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from sweeper.errors import Unsupported
from sweeper.options.base import Change, Context, Option, refuse_first

GenerationKind = StrEnum("GenerationKind", "none graphs")
NOTHING_GENERATES = "it is for the `generate` calls of TRL's GRPOTrainer and RLOOTrainer"


@dataclass
class Generation(Option):
    named_by = "kind"

    kind: GenerationKind = GenerationKind.none

    @property
    def active(self) -> bool:
        return self.kind is not GenerationKind.none

    def require_support(self, context: Context) -> None:
        if not self.active:
            return
        model = context.model
        obstacles = {
            "needs a transformers model of text": not model.reads_tokens,
            "needs a model whose attention sdpa can compute": not model.takes_sdpa,
            "caches keys and values, and not the state of a recurrence": model.linear_attention or model.convolves,
            "cannot capture a RoPE that depends on a batch's length": model.rope_switch,
            "cannot replay the reference's routing of experts, which the verdict needs": model.experts,
            "cannot replay a patch's Python": context.setup.kernels.patch,
        }
        refuse_first("generation=graphs", obstacles)

    def install(self, target: Any, change: Change) -> None:
        if target.owns_weights:
            raise Unsupported(f"{NOTHING_GENERATES}; try `sweeper tune` with such a script")
        from sweeper.options.generation.decoder import Decoder

        with target.autocast():
            target.decoder = decoder = Decoder(target.model, target.device, target.setup.fusion.triton)
        how = "replayed from CUDA graphs" if decoder.captures_graphs else "run eagerly, since a CPU has no graphs"
        change.proofs.append(f"generation: each distinct prompt is read once, and decoding is {how}")
        change.pooled_bytes = decoder.pooled_bytes
        change.release = decoder.release
        change.on_undo(decoder.release)
