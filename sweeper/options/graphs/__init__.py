"""graphs: the backbone's forward and backward pass as CUDA graphs, for steps in which the GPU waits for Python."""

from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Any

from sweeper.errors import Unsupported
from sweeper.options.attention import PACKAGES, Backend
from sweeper.options.base import Bound, Change, Context, Option, refuse_first

GraphKind = StrEnum("GraphKind", "none cuda")


@dataclass
class Graphs(Option):
    relieves = (Bound.launches,)

    kind: GraphKind = GraphKind.none

    @property
    def active(self) -> bool:
        return self.kind is not GraphKind.none

    def require_support(self, context: Context) -> None:
        if not self.active:
            return
        context.require_gpu("graphs=cuda")
        context.require_causal_lm("graphs=cuda")
        if not context.model.reads_tokens:
            return
        setup = context.setup
        model = context.model
        obstacles = {
            "needs batching=packed": not setup.packed,
            "needs sdpa, flash or our own attention, which can read the bounds on the GPU": setup.attention.backend
            not in (Backend.sdpa, Backend.flash, Backend.triton, *PACKAGES),
            "cannot capture compiled layers, whose guards run in Python": setup.compiled,
            "cannot replay a patch's Python": setup.kernels.patch,
            "cannot replay the reference's routing of experts, which the verdict needs": model.experts,
            "cannot capture linear attention, which reads the examples' bounds on the host": model.linear_attention,
            "cannot capture a RoPE that depends on a batch's length": model.rope_switch,
        }
        refuse_first("graphs=cuda", obstacles)

    def install(self, target: Any, change: Change) -> None:
        from sweeper.models.structure import backbone, reads_tokens
        from sweeper.options.graphs.any_module import ModuleReplayer
        from sweeper.options.graphs.replayer import Replayer

        replayer: Replayer | ModuleReplayer
        if reads_tokens(target.model):
            module = backbone(target.model)
            replayer = Replayer(module, target.budget, target.checks, target.batch_of)
        else:
            module = target.model
            replayer = ModuleReplayer(module)
            change.whole_replays = partial(getattr, replayer, "whole_replays")
        module.forward = replayer
        target.replays = True
        change.proofs.append("graphs: the backbone is replayed, once a replay has matched an eager pass")
        change.pooled_bytes = replayer.pooled_bytes
        change.release = replayer.release
        change.captures = lambda: replayer.captures
        change.prove_step, change.warnings = partial(_prove, replayer), partial(_eager_passes, replayer)
        change.on_undo(replayer.release)


def _prove(replayer: Any) -> list[str]:
    if replayer.causes or not replayer.replays:
        raise Unsupported(f"the checked step was not replayed: {min(replayer.causes, default='it brought no bounds')}")
    return [f"graphs: the checked step was {replayer.replays} replays of CUDA graphs"]


def _eager_passes(replayer: Any) -> list[str]:
    return [f"Some passes ran without CUDA graphs: {why}." for why in sorted(replayer.causes)]
