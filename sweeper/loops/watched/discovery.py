"""Finding a script's models: the outermost modules that it calls in one step. It imports nothing but torch."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from sweeper.libraries import package_of
from sweeper.loops.watched.layouts import Layouts, layouts_of

LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning")
UNEVEN_RANKS = "it uses DDP's `join`, and so its processes may not take their steps together"
MOST_CALLS = 1024  # of a step, that are noted
Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Called:
    """How a script calls one module in its step."""

    module: nn.Module
    autocast: torch.dtype | None  # around its first call
    is_training: bool  # its mode
    calls: list[Call] = field(default_factory=list)
    with_gradients: bool = False
    layouts: Layouts = field(default_factory=list)  # of its outputs


@dataclass
class Sighting:
    """One whole step, from one update of `optimizers[0]` to its next."""

    optimizers: list[Any]
    modules: dict[nn.Module, Called] = field(default_factory=dict)
    updates: int = 0
    seconds: float = 0
    has_ddp: bool = False
    obstacle: str | None = None  # why it must run as it is written


def ambient_autocast() -> torch.dtype | None:
    kind = next((kind for kind in ("cuda", "cpu") if torch.is_autocast_enabled(kind)), None)
    return torch.get_autocast_dtype(kind) if kind else None


def differentiates_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the script has asked for an input's own gradient, as a gradient penalty does."""
    tensors = (each for each in tree_leaves((args, kwargs)) if type(each) is Tensor)
    return torch.is_grad_enabled() and any(each.requires_grad and each.is_leaf for each in tensors)


def why_transformed() -> str | None:
    """What the script has put around the present call, that depends on which operations it runs."""
    if torch._C._functorch.peek_interpreter_stack() is not None or forward_ad._current_level >= 0:
        return "it calls its model inside torch.func or forward-mode AD"
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return "it traces a call of its model"
    if torch._C._autograd._top_saved_tensors_default_hooks(True):
        return "it checkpoints or offloads a whole call of its model"
    return None


class Discovery:
    """Stands in for `nn.Module.__call__`, but not inside a model: a compiler would trace it there."""

    def __init__(self, optimizer: Any) -> None:
        self.sighting = Sighting([optimizer])
        self._own: Callable[..., Any] = nn.Module.__call__
        self._thread = threading.get_ident()
        self._is_over = False
        self._began = _now()

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return own(module, *args, **kwargs)
            return self._call(module, args, kwargs)

        own = self._own
        self._ours = call
        self._put(call)

    @property
    def is_in_model(self) -> bool:
        return nn.Module.__call__ is self._own

    def start_again(self, edge: Any) -> None:
        self.sighting.optimizers.insert(0, edge)
        self.sighting.modules.clear()
        self._began = _now()

    def end(self) -> Sighting:
        self.sighting.seconds = _now() - self._began
        self._is_over = True
        self._put(self._own)
        return self.sighting

    def _call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_recomputed = torch._C._current_graph_task_id() != -1
        if isinstance(module, DistributedDataParallel):
            self.sighting.has_ddp = True
            if module._join_config.enable:
                self.sighting.obstacle = UNEVEN_RANKS
        if is_recomputed or threading.get_ident() != self._thread or _only_passes_on(module):
            return self._own(module, *args, **kwargs)
        self._note(module, args, kwargs)
        self._put(self._own)
        try:
            outputs = self._own(module, *args, **kwargs)
        finally:
            if not self._is_over:
                self._put(self._ours)
        self.sighting.modules[module].layouts = layouts_of(outputs)
        return outputs

    def _note(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        called = self.sighting.modules.get(module)
        if not called or (torch.is_grad_enabled() and not called.with_gradients):
            called = Called(module, ambient_autocast(), module.training, with_gradients=torch.is_grad_enabled())
            self.sighting.modules[module] = called
        if torch.is_grad_enabled() and len(called.calls) < MOST_CALLS:  # which keeps their inputs
            called.calls.append((args, kwargs))

    @staticmethod
    def _put(call: Callable[..., Any]) -> None:
        nn.Module.__call__ = call  # type: ignore[method-assign]


def _only_passes_on(module: nn.Module) -> bool:
    """Whether it wraps a model, or is a LightningModule whose `forward` stands for its `training_step` under DDP."""
    if isinstance(module, DistributedDataParallel) or package_of(module) in LIGHTNING:
        return True
    return package_of(vars(module).get("forward")) in LIGHTNING


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
