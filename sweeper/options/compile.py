"""compile: each layer, or the whole model, through torch.compile."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import cache, partial, update_wrapper
from types import CodeType
from typing import Any

from sweeper.errors import Unsupported
from sweeper.options.base import Bound, Change, Context, Destination, Export, Option, Target, sentences

# Past its limit, dynamo would go on in eager mode with only a line in the log. Scales and epsilons never change.
DYNAMO = {"recompile_limit": 64, "fail_on_recompile_limit_hit": True, "specialize_float": True}
WRAPPERS = {"new_forward"}  # transformers' wrapper of an attention module, whose own forward is compiled all the same
CompileMode = StrEnum("CompileMode", "none layers autotune model")
IN_TORCH = {
    CompileMode.layers: "default",
    CompileMode.autotune: "max-autotune-no-cudagraphs",
    CompileMode.model: "default",
}
# A script's own backward pass can be neither repeated nor refused. So it must not compile, and may retain its graph.
AUTOGRAD = {"force_non_lazy_backward_lowering": True, "donated_buffer": False}
COMPILE_S = 60  # about what compiling a model's layers takes, from cold caches


@dataclass
class Compile(Option):
    export_covers = ("mode",)
    relieves = (Bound.memory, Bound.launches)

    mode: CompileMode = CompileMode.none

    @property
    def active(self) -> bool:
        return self.mode is not CompileMode.none

    def require_support(self, context: Context) -> None:
        if self.active:
            context.require_own_loop("compiled layers")
        if self.mode is CompileMode.model and context.model.reads_tokens and not context.workload.own_task:
            raise Unsupported("a model of text is compiled by layer, since its batches differ; try compile=layers")

    def export(self, to: Destination) -> Export:
        settings: dict[str, Any] = {"torch_compile": self.active}
        tuned = self.mode is CompileMode.autotune
        gap = "It compiles in a way of its own."
        if to.trainer == "axolotl":
            checkpointed = to.setup.checkpointing.is_on_in(to)
            settings["torch_compile_regional"] = self.active and not checkpointed
            whole = checkpointed and "It refuses compiled layers with checkpointing, so the whole model is compiled."
            gap = sentences(whole or gap, tuned and "It cannot autotune without CUDA graphs, so that is off.") or gap
        elif tuned:
            settings["torch_compile_mode"] = IN_TORCH[self.mode]
        return Export(settings, gap if self.active else None)

    def install(self, target: Target, change: Change) -> None:
        import torch

        from sweeper.kernels.written_attention import compile_graph
        from sweeper.models.structure import expert_blocks, reads_tokens

        for block in expert_blocks(target.model).values():  # their shapes depend on the data
            block.forward = torch.compiler.disable(block.forward)
        if self.mode is CompileMode.model or not (target.owns_weights or reads_tokens(target.model)):
            parts = [target.model] if self.mode is CompileMode.model else target.layers
            for part in parts:
                forward = _forward_with_unique_code(part) if part is target.model else part.forward
                part.forward = _ForAnyLoop(forward, IN_TORCH[self.mode], dynamic=None, backend=compile_graph)
            require_graphs(f"{len(parts)} modules", change)
            return
        for layer in target.layers:  # they share their code, so it is compiled once
            compiled = Compiled(layer.forward, IN_TORCH[self.mode])
            layer.forward = partial(_in_training, compiled) if target.has_autograd else compiled
        require_graphs(f"{len(target.layers)} layers", change)


class Compiled:
    """A function that is called under our dynamo settings. With `dynamic=None`, it expects its shapes to stay."""

    def __init__(
        self,
        function: Callable[..., Any],
        mode: str = "default",
        dynamic: bool | None = True,
        backend: Any = "inductor",
    ) -> None:
        import torch

        self.function = function
        self.compiled = torch.compile(function, dynamic=dynamic, mode=mode, backend=backend)
        update_wrapper(self, function, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return strictly(self.compiled, *args, **kwargs)


class _ForAnyLoop(Compiled):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        import torch._functorch.config

        with torch._functorch.config.patch(AUTOGRAD):
            return super().__call__(*args, **kwargs)


def strictly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function under our dynamo settings, which leaves the process's own as they are."""
    import torch._dynamo

    with torch._dynamo.config.patch(DYNAMO):
        return function(*args, **kwargs)


def graph_count() -> int:
    """How many graphs this process has compiled."""
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def require_graphs(subject: str, change: Change) -> None:
    """Make `change` prove that something is compiled from now on, and warn of functions that stay eager."""
    change.prove_step = partial(_prove, subject, graph_count())
    change.warnings = partial(_left_eager, time.time())


def _prove(subject: str, graphs_before: int) -> list[str]:
    graphs = graph_count() - graphs_before
    if not graphs:
        raise Unsupported("torch.compile fell back to eager: it compiled nothing. Is TORCHDYNAMO_DISABLE set?")
    return [f"compile: {subject} ran as {graphs} graphs"]


def _left_eager(since: float) -> list[str]:
    from torch._dynamo.utils import get_compilation_metrics

    failed = {str(m.co_name) for m in get_compilation_metrics() if m.fail_type and (m.start_time or 0) > since}
    names = ", ".join(sorted(failed - WRAPPERS))
    return [f"torch.compile left {names} in eager mode; TORCH_LOGS=graph_breaks says why."] if names else []


def _forward_with_unique_code(model: Any) -> Callable[..., Any]:
    """Wrap the forward pass in a function whose code object is unique to this kind and size of model.

    dynamo takes two calls of one wrapper for one function whose shapes vary. It would compile a UNet with symbolic
    shapes because an autoencoder came first, which is several times as slow to compile.
    """
    forward = model.forward

    def call(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    weights = sum(weight.numel() for weight in model.parameters())
    call.__code__ = _renamed(call.__code__, f"{type(model).__name__}_{weights}")
    return update_wrapper(call, forward, updated=())


@cache
def _renamed(code: CodeType, name: str) -> CodeType:
    return code.replace(co_name=name)


def _in_training(compiled: Compiled, /, *args: Any, **kwargs: Any) -> Any:
    import torch

    if not torch.is_grad_enabled():  # generating with a cache would compile every layer separately
        return compiled.function(*args, **kwargs)
    # So would a first layer whose input, from frozen embeddings, needs no gradient.
    first = args[0] if args else None
    if isinstance(first, torch.Tensor) and first.is_floating_point() and not first.requires_grad:
        args = (first.detach().requires_grad_(), *args[1:])
    return compiled(*args, **kwargs)
