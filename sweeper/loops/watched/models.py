"""Which of the modules that a script calls get shadows, and the entry through which their calls reach us."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.state import AcceleratorState
from torch import nn

from sweeper.batching.layout import NotUnderstood
from sweeper.loops import plain
from sweeper.loops.describing import Outline
from sweeper.loops.tuner import sizes_of
from sweeper.loops.watched import horizon
from sweeper.loops.watched.discovery import Call, Called, Sighting
from sweeper.loops.watched.layouts import Layouts
from sweeper.models import edits
from sweeper.models.traversal import modules_of, parameters_of
from sweeper.options.precision import Dtype
from sweeper.runtime import ranks
from sweeper.shadow import calls, install
from sweeper.shadow.copying import uncompiled, without_autocast
from sweeper.shadow.precision import NARROW_DTYPES
from sweeper.shadow.sharding import is_sharded

NAME = "The script's loop"
MOST_MODELS = 6
MOST_OPTIMIZERS = 8
LEAST_SHARE = 0.01  # of the main model's weights, for another to be worth a shadow
SLOT = "_compiled_call_impl"  # torch calls this attribute in place of a module, and leaves it out of copies and pickles


@dataclass(eq=False)
class Model:
    """A module that the script calls, and the part of it that gets a shadow."""

    entry: nn.Module
    core: nn.Module
    ambient: torch.dtype | None  # the autocast around its calls
    is_training: bool
    weights: int
    trains: bool
    layouts: Layouts

    @classmethod
    def of(cls, called: Called) -> "Model":
        core = uncompiled(called.module)
        core = core if is_sharded(core) else install.core_of(core)
        weights = list(parameters_of(core))
        trains = called.with_gradients and any(weight.requires_grad for weight in weights)
        count = sum(map(torch.numel, weights))
        return cls(called.module, core, called.autocast, called.is_training, count, trains, called.layouts)

    @property
    def has_accelerates_autocast(self) -> bool:
        forward = uncompiled(self.entry).forward
        return without_autocast(forward) != forward

    @property
    def autocast(self) -> Dtype | None:
        if self.has_accelerates_autocast:
            return Dtype(AcceleratorState._shared_state["_mixed_precision"])
        return NARROW_DTYPES.get(self.ambient) if self.ambient else None

    @property
    def is_compiled(self) -> bool:
        modules = modules_of(self.entry)
        return any(uncompiled(each) is not each or _compiled_call(each) for each in modules)

    def inputs_of(self, call: Call) -> Any:
        """A call's inputs by name, where they have names. A wrapper's single mapping stands for itself."""
        args, kwargs = call
        try:
            inputs = calls.by_name(uncompiled(self.entry), args, kwargs)
        except NotUnderstood:
            return [*args, *kwargs.values()]
        first: Any = next(iter(inputs.values()), None)
        return first if hasattr(first, "keys") and "input_ids" in first else inputs


class Entry:
    """It sends a module's calls to `handler`, which is given the function that runs a call as it is written."""

    def __init__(self, module: nn.Module, handler: Callable[[Callable[..., Any], Call], Any]) -> None:
        self._module = module
        self._handler = handler
        self._replaced = vars(module).get(SLOT, edits.Missing.value)
        self.own_compiled = _compiled_call(module)
        vars(module)[SLOT] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        own = self.own_compiled or self._module._call_impl
        if torch.compiler.is_compiling():
            return own(*args, **kwargs)
        return self._handler(own, (args, kwargs))

    def remove(self) -> None:
        if vars(self._module).get(SLOT) is self:
            edits.put(self._module, (SLOT,), self._replaced)


def _compiled_call(module: nn.Module) -> Any:
    """What `module.compile()` has put there."""
    found = vars(module).get(SLOT)
    return found.own_compiled if isinstance(found, Entry) else found


def all_models(sighting: Sighting) -> list[Model]:
    """The called modules that have weights and are no part of another. The largest of those that train comes first."""
    inner = {each for module in sighting.modules for each in modules_of(module)[1:]}
    found = [Model.of(called) for module, called in sighting.modules.items() if module not in inner]
    return sorted((model for model in found if model.weights), key=lambda model: (not model.trains, -model.weights))


def worth_a_shadow(models: list[Model]) -> list[Model]:
    return [model for model in models if model.weights >= LEAST_SHARE * models[0].weights]


def why_as_written(sighting: Sighting, models: list[Model]) -> str | None:
    if plain.is_in_use():
        return "it applies a winner itself, through sweeper.apply"
    if sighting.obstacle:
        return sighting.obstacle
    if len(sighting.optimizers) > MOST_OPTIMIZERS:
        return f"it steps {len(sighting.optimizers)} optimizers, as if each weight had its own"
    if not (models and models[0].trains):
        return "it never calls the model that it trains, or does so only inside code that it compiles"
    if any(isinstance(module, torch.jit.ScriptModule) for module in models[0].entry.modules()):
        return "its model has parts in TorchScript, which cannot be copied"
    if sum(model.trains for model in models) > MOST_MODELS:
        return "it calls a model's parts by hand"
    if ranks.count() > 1 and not (sighting.has_ddp or is_sharded(models[0].core)):
        return "its processes use neither DDP nor FSDP2, and so may not take their steps together"
    return None


def first_batches(sighting: Sighting, main: Model) -> list[Any]:
    return list(map(main.inputs_of, sighting.modules[main.entry].calls))


def outline_of(sighting: Sighting, models: list[Model]) -> Outline:
    main = models[0]
    batches = first_batches(sighting, main)
    own = set(parameters_of(main.core))
    trained = ((each, group["params"]) for each in sighting.optimizers for group in each.param_groups)
    optimizer = next((each for each, weights in trained if own.intersection(weights)), sighting.optimizers[0])
    return Outline(
        name=NAME,
        models=[model.core for model in models],
        optimizer=optimizer,
        device=install.device_of(main.core),
        autocast=main.autocast,
        compiles=main.is_compiled,
        batch_size=len(sizes_of(batches[:1])),
        accumulation=len(batches),
        steps=horizon.stated_steps(sighting.optimizers[0]),
        is_sharded=is_sharded(main.core),
        owns_loop=True,
    )
