"""compile: each layer through torch.compile, and a watch on whatever a setup has it compile."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._dynamo import utils as dynamo

from sweeper.errors import Unsupported
from sweeper.records.config.setup import Backend, CompileMode, Setup

MODES = {CompileMode.layers: "default", CompileMode.autotune: "max-autotune-no-cudagraphs"}
MOST_VARIANTS = 64
MOST_RECORDS = 10_000  # of attempts to compile a function; dynamo keeps only its last 64 by default
ONLY_GLUE = {"new_forward"}  # transformers' wrapper of an attention module, whose own forward is compiled all the same


class Compiler:
    def __init__(self, subject: str) -> None:
        """From here on, what is compiled counts as `subject`'s."""
        config: Any = torch._dynamo.config
        # Past its limit, dynamo would go on in eager mode with only a line in the log.
        config.recompile_limit, config.fail_on_recompile_limit_hit = MOST_VARIANTS, True
        config.specialize_float = True  # scales and epsilons never change
        self.subject = subject
        self._graphs_before = dynamo.counters["stats"]["unique_graphs"]
        dynamo.clear_compilation_metrics()
        dynamo.set_compilation_metrics_limit(MOST_RECORDS)

    @property
    def graphs(self) -> int:
        return dynamo.counters["stats"]["unique_graphs"] - self._graphs_before

    def prove(self) -> str:
        """Call after a step."""
        if not self.graphs:
            raise Unsupported("torch.compile fell back to eager: it compiled nothing. Is TORCHDYNAMO_DISABLE set?")
        return f"compile: {self.subject} ran as {self.graphs} graphs"

    def warnings(self) -> list[str]:
        refused = {str(attempt.co_name) for attempt in dynamo.get_compilation_metrics() if attempt.fail_type}
        if names := ", ".join(sorted(refused - ONLY_GLUE)):
            return [f"torch.compile left {names} in eager mode; TORCH_LOGS=graph_breaks says why."]
        return []


def apply(layers: list[torch.nn.Module], setup: Setup, trains: bool) -> Compiler | None:
    if not setup.compiled:  # flex compiles itself, and in eager mode would hold every score
        return Compiler("flex attention") if setup.attention.backend is Backend.flex else None
    for layer in layers:  # they share their code, so it is compiled once
        compiled = torch.compile(layer.forward, dynamic=True, mode=MODES[setup.compile.mode])
        layer.forward = partial(_in_training, compiled, layer.forward) if trains else compiled
    return Compiler(f"{len(layers)} layers")


def _in_training(compiled: Callable[..., Any], plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():  # generating with a cache would compile every layer apart
        return plain(*args, **kwargs)
    # So would a first layer whose input, from frozen embeddings, needs no gradient.
    first = args[0] if args else None
    if isinstance(first, torch.Tensor) and first.is_floating_point() and not first.requires_grad:
        args = (first.detach().requires_grad_(), *args[1:])
    return compiled(*args, **kwargs)
