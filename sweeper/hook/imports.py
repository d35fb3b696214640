"""Watching the command's imports: calling back after some, and keeping the garbage collector out of the libraries'."""

import gc
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from typing import Any

from sweeper import collector
from sweeper.libraries import LIBRARIES


class ImportWatcher:
    """An import finder that finds nothing itself, and calls a module's callback once that module has run."""

    def __init__(self, callbacks: dict[str, Callable[[Any], object]]) -> None:
        self.callbacks = callbacks
        self._sought: set[str] = set()  # by the other finders, on this one's behalf

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        begins_library = name.partition(".")[0] in LIBRARIES and gc.isenabled()
        if name in self._sought or not (name in self.callbacks or begins_library):
            return None
        self._sought.add(name)
        try:
            spec: Any = find_spec(name)
        finally:
            self._sought.remove(name)
        if spec and spec.loader and (name in self.callbacks or isinstance(spec.loader, SourceFileLoader)):
            spec.loader.exec_module = partial(self._execute, spec.loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[Any], None], module: Any) -> None:
        with collector.paused():
            execute(module)
            callback = self.callbacks.pop(module.__name__, None)
            if callback:
                callback(module)
