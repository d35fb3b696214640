"""compile: each layer through torch.compile. The layers share their code, so it is compiled once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._dynamo.utils import counters

from sweeper.errors import Unsupported
from sweeper.records.config import Compile, CompileMode

MODES = {CompileMode.layers: "default", CompileMode.autotune: "max-autotune-no-cudagraphs"}
MOST_VARIANTS = 64


class Compiler:
    def __init__(self, layers: list[torch.nn.Module], settings: Compile) -> None:
        config: Any = torch._dynamo.config
        # Past its limit, dynamo would go on in eager mode with only a line in the log.
        config.recompile_limit, config.fail_on_recompile_limit_hit = MOST_VARIANTS, True
        config.specialize_float = True  # scales and epsilons never change
        self.layers = len(layers)
        self._before = self._counts()
        for layer in layers:
            layer.forward = partial(
                _with_gradient, torch.compile(layer.forward, dynamic=True, mode=MODES[settings.mode])
            )

    @property
    def graphs(self) -> int:
        return self._counts()[0] - self._before[0]

    def prove(self) -> str:
        """Call after a step."""
        if not self.graphs:
            raise Unsupported("torch.compile fell back to eager: it compiled nothing. Is TORCHDYNAMO_DISABLE set?")
        return f"compile: {self.layers} layers ran as {self.graphs} graphs"

    def warnings(self) -> list[str]:
        if refused := self._counts()[1] - self._before[1]:
            return [f"torch.compile left {refused} functions in eager mode; TORCH_LOGS=graph_breaks says why."]
        return []

    @staticmethod
    def _counts() -> tuple[int, int]:
        return counters["stats"]["unique_graphs"], counters["frames"]["total"] - counters["frames"]["ok"]


def _with_gradient(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Above frozen embeddings, the first layer's input needs no gradient, and that layer would be compiled apart."""
    first = args[0] if args else None
    if torch.is_grad_enabled() and isinstance(first, torch.Tensor) and first.is_floating_point():
        args = (first if first.requires_grad else first.detach().requires_grad_(), *args[1:])
    return forward(*args, **kwargs)
