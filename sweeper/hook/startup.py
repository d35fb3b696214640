"""What the hook does as a Python process starts: it waits for torch and for transformers' Trainer to be imported."""

import os
import random
import signal
import sys
from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any

from sweeper.hook import WORLD_SIZE, CellRun, RealRun, current_order


def install() -> None:
    if not (order := current_order()):
        return
    callbacks: dict[str, Callable[[Any], object]] = {
        "torch": partial(_on_torch, order),
        "transformers.trainer": partial(_on_trainer, order),
    }
    if isinstance(order, CellRun):
        _keep_one_rank()
        random.seed(order.seed)  # most scripts draw an adapter's or a head's weights before the trainer seeds
        callbacks["numpy.random"] = lambda module: module.seed(order.seed)
        os.open(order.marker, os.O_RDONLY)
    for name in callbacks.keys() & sys.modules.keys():
        callbacks.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(callbacks))


class _AfterImport:
    """An import finder that finds nothing itself, and calls a module's callback once that module has run."""

    def __init__(self, callbacks: dict[str, Callable[[Any], object]]) -> None:
        self.callbacks = callbacks

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not (callback := self.callbacks.pop(name, None)):
            return None
        try:
            spec: Any = find_spec(name)
        finally:
            self.callbacks[name] = callback  # libraries look for a module without importing it
        if spec and spec.loader:
            spec.loader.exec_module = partial(self._execute, spec.loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[Any], None], module: Any) -> None:
        execute(module)
        if callback := self.callbacks.pop(module.__name__, None):
            callback(module)


def _keep_one_rank() -> None:
    """A cell has one GPU. So of a launcher's ranks, the first runs as a world of its own, and the others sleep."""
    if "LOCAL_RANK" not in os.environ:
        return
    while int(os.environ["LOCAL_RANK"]) > 0:
        signal.pause()
    os.environ.setdefault(WORLD_SIZE, os.environ.get("WORLD_SIZE", "1"))
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")


def _takeover(order: RealRun | CellRun) -> Any:
    """The object that carries out the order. Its module is imported late, since it needs our dependencies."""
    return import_module(f"sweeper.takeover.{'real_run' if isinstance(order, RealRun) else 'cell_run'}").takeover(order)


def _on_torch(order: RealRun | CellRun, torch: Any) -> None:
    if isinstance(order, CellRun):
        torch.manual_seed(order.seed)
    _takeover(order).after_torch()


def _on_trainer(order: RealRun | CellRun, module: Any) -> None:
    """Wrap the two methods of the base class that every trainer goes through, whatever its own signatures."""
    own_init, own_train, takeover = module.Trainer.__init__, module.Trainer.train, _takeover(order)

    @wraps(own_init)
    def __init__(self: Any, model: Any = None, args: Any = None, *more: Any, **keywords: Any) -> None:
        args = module.TrainingArguments("tmp_trainer") if args is None else args  # as Trainer would
        takeover.before_init(self, args)
        own_init(self, model, args, *more, **keywords)

    @wraps(own_train)
    def train(self: Any, *args: Any, **keywords: Any) -> Any:
        return takeover.train(self, partial(own_train, self), *args, **keywords)

    module.Trainer.__init__, module.Trainer.train = __init__, train
