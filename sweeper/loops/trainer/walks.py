"""Shortening the libraries' walks through the model, which they take for each of the trainer's batches.

On a model of 1,500 modules, they add 10 ms to a batch of SFT and 80 ms to one of DPO, in which the GPU is idle.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from operator import attrgetter
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn

from sweeper.libraries import is_users
from sweeper.models.traversal import RememberedModules

ADAPTER_LAYERS = BaseTunerLayer, AuxiliaryTrainingWrapper
# These switch the model's checkpointing off and on around each reference pass, only to avoid a warning.
PREFERENCE_TRAINERS = ("trl.trainer.dpo_trainer", "trl.trainer.kto_trainer")


class QuickWalks:
    def __init__(self) -> None:
        self._modules: list[nn.Module] = []  # the model first
        self._members: set[nn.Module] = set()
        self._remembered = cache(RememberedModules)  # by the module that a walk starts from
        self._may_skip_train = False
        self._status_fields: set[str] = set()  # that have been read of PEFT's report on the adapters
        self._reset: set[BaseTunerLayer] = set()  # the layers that PEFT has switched on since `look_at`
        self._switched_off: set[BaseTunerLayer] = set()  # by their flag alone

    def look_at(self, model: nn.Module) -> None:
        """Call whenever the user's code may have changed the model."""
        self._reset = set()
        self._switched_off = set()
        modules = self._remembered(model).modules()
        is_known = modules == self._modules  # new modules get one real call of `train`
        if not is_known:
            self._modules = modules
            self._members = set(modules)
            self._remembered.cache_clear()
        kinds: set[Any] = set(map(type, modules))
        has_own_train = any(is_users(kind.train) for kind in kinds) or any("train" in vars(each) for each in modules)
        self._may_skip_train = is_known and not has_own_train

    @contextmanager
    def taken(self, is_librarys: bool, decides_checkpointing: bool = False) -> Iterator[None]:
        """The block of the trainer's step. `is_librarys` says that it has no code of the user's.

        With `decides_checkpointing`, the setup does, and the model's own switch has no effect.
        """
        with ExitStack() as stack:
            if self._may_skip_train:
                stack.enter_context(patch.object(nn.Module, "train", self._quick_train(nn.Module.train)))
            if is_librarys:
                stack.enter_context(patch.object(nn.Module, "modules", self._quick_modules(nn.Module.modules)))
                status = self._quick_status(PeftModel.get_model_status)
                stack.enter_context(patch.object(PeftModel, "get_model_status", status))
                switch = self._quick_switch(BaseTunerLayer.enable_adapters)
                stack.enter_context(patch.object(BaseTunerLayer, "enable_adapters", switch))
            if is_librarys and decides_checkpointing:
                for module in map(sys.modules.get, PREFERENCE_TRAINERS):
                    if hasattr(module, "disable_gradient_checkpointing"):
                        stack.enter_context(patch.object(module, "disable_gradient_checkpointing", _no_block))
            yield

    def _quick_train(self, own: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
        def train(module: nn.Module, mode: bool = True) -> nn.Module:
            if module is self._modules[0] and mode is True and all(map(attrgetter("training"), self._modules)):
                return module
            return own(module, mode)

        return train

    def _quick_modules(self, own: Callable[..., Iterator[nn.Module]]) -> Callable[..., Iterator[nn.Module]]:
        def modules(module: nn.Module, *args: Any, **kwargs: Any) -> Iterator[nn.Module]:
            if args or kwargs or module not in self._members:  # we may edit our copies as we walk them
                return own(module, *args, **kwargs)
            return iter(self._remembered(module).modules())

        return modules

    def _quick_switch(self, own: Callable[[Any, bool], None]) -> Callable[[Any, bool], None]:
        """Switch adapters off for a pass without gradients, and on again, by their flag alone.

        PEFT also freezes their weights, which such a pass cannot notice. Switching on resets which of them train,
        whatever they did before. That has to happen only once, until the user's code runs again.
        """

        def enable_adapters(layer: Any, enabled: bool) -> None:
            if enabled and layer in self._switched_off:
                self._switched_off.remove(layer)
            elif enabled or layer.disable_adapters or torch.is_grad_enabled():
                own(layer, enabled)
                return
            else:
                if layer not in self._reset:
                    own(layer, True)
                    self._reset.add(layer)
                self._switched_off.add(layer)
            vars(layer)["_disable_adapters"] = not enabled

        return enable_adapters

    def _quick_status(self, own: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Skip PEFT's slow report on the adapters, once a whole batch has read only its field `enabled`.

        `enabled` is computed at once, since PEFT may read it after it has switched the adapters off.
        """
        needs_only_enabled = self._status_fields == {"enabled"}

        def get_model_status(model: Any) -> Any:
            if needs_only_enabled:
                layers = (each for each in self._remembered(model).modules() if isinstance(each, ADAPTER_LAYERS))
                switches = {not layer.disable_adapters for layer in layers}
                if len(switches) == 1:
                    return SimpleNamespace(enabled=switches.pop())
            return _WatchedStatus(own(model), self._status_fields)

        return get_model_status


def _no_block(*_: Any, **__: Any) -> nullcontext[None]:
    return nullcontext()


class _WatchedStatus:
    """PEFT's report on a model's adapters, which notes the fields that are read."""

    def __init__(self, status: Any, fields_read: set[str]) -> None:
        self._status = status
        self._fields_read = fields_read

    def __getattr__(self, name: str) -> Any:
        self._fields_read.add(name)
        return getattr(self._status, name)
