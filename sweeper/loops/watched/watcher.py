"""Following every optimizer and backward pass of a process, and handing each training that it finds to a listener.

A training's first two steps run as they are written. It imports nothing but torch until then.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from sweeper.loops.watched.discovery import Discovery, Sighting

MOST_UPDATES = 64  # of other optimizers within one step; after more, the first is taken to have retired
MOST_TRAININGS = 32  # a script that makes a new optimizer all the time is no longer followed
SECOND_ORDER = "it takes a double backward pass"
ASKS_FOR_GRADIENTS = "it calls torch.autograd.grad"


@dataclass
class BackwardRequest:
    """A backward pass that the script has asked for."""

    take_from: Callable[[Any, Any], Any]  # roots and their gradients
    roots: Any
    upstreams: Any
    targets: Any  # whose gradients are wanted; without any, all leaves'
    is_second_order: bool

    def take(self) -> Any:
        return self.take_from(self.roots, self.upstreams)


class Listener(Protocol):
    def before_update(self, optimizer: Any) -> None: ...

    def after_update(self, optimizer: Any) -> None: ...

    def backward(self, request: BackwardRequest) -> Any: ...

    def close(self) -> None: ...


class Watcher:
    def __init__(self, begin: Callable[[Sighting], Listener | None]) -> None:
        """It holds a listener only weakly, so that a script can free its model."""
        self.begin = begin
        self.trainings = 0
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        self._discovery: Discovery | None = None
        self._listener: Callable[[], Listener | None] = _nobody
        self._thread = threading.get_ident()
        self._is_suspended = False
        self._own_backward = torch.autograd._engine_run_backward  # type: ignore[attr-defined]
        torch.autograd._engine_run_backward = self._backward  # type: ignore[attr-defined,assignment]
        self._hooks = (
            register_optimizer_step_pre_hook(self._before_update),
            register_optimizer_step_post_hook(self._after_update),
        )

    def close(self) -> None:
        self.end_training()
        torch.autograd._engine_run_backward = self._own_backward  # type: ignore[attr-defined]
        for hook in self._hooks:
            hook.remove()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """The block of someone else's training, or of our own work."""
        was = self._is_suspended
        self._is_suspended = True
        try:
            yield
        finally:
            self._is_suspended = was

    def end_training(self) -> None:
        if self._discovery:
            self._discovery.end()
        listener = self._listener()
        self._discovery = None
        self._listener = _nobody
        if listener:
            listener.close()

    @property
    def _is_watching(self) -> bool:
        if torch.compiler.is_compiling():
            return False
        return not self._is_suspended and threading.get_ident() == self._thread

    def _before_update(self, optimizer: Any, *_: Any) -> None:
        if not self._is_watching:
            return
        listener = self._listener()
        if listener and optimizer in self._known and not _is_nested():
            listener.before_update(optimizer)

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        if not self._is_watching or _is_nested():
            return
        is_new = optimizer not in self._known
        self._known.add(optimizer)
        listener = self._listener()
        with self.suspended():
            if self._discovery:
                self._discover(optimizer, is_new)
            elif is_new:
                self._start_with(optimizer)
            elif listener:
                listener.after_update(optimizer)

    def _start_with(self, optimizer: Any) -> None:
        self.end_training()
        if self.trainings < MOST_TRAININGS:
            self.trainings += 1
            self._discovery = Discovery(optimizer)

    def _discover(self, optimizer: Any, is_new: bool) -> None:
        """The optimizer that began last is the step's edge. At an earlier one, a GAN's graph is still in use."""
        assert self._discovery
        sighting = self._discovery.sighting
        sighting.updates += 1
        if optimizer is sighting.optimizers[0]:
            self._discovery.end()
            self._discovery = None
            listener = self.begin(sighting)
            self._listener = weakref.ref(listener) if listener else _nobody
        elif sighting.updates > MOST_UPDATES:
            self._start_with(optimizer)
        elif is_new:
            self._discovery.start_again(optimizer)
        elif not any(optimizer is each for each in sighting.optimizers):
            sighting.optimizers.append(optimizer)

    def _backward(
        self, roots: Any, upstreams: Any, keeps: Any, is_second_order: bool, targets: Any, *args: Any, **kwargs: Any
    ) -> Any:
        def take_from(roots: Any, upstreams: Any) -> Any:
            return self._own_backward(roots, upstreams, keeps, is_second_order, targets, *args, **kwargs)

        request = BackwardRequest(take_from, roots, upstreams, targets, is_second_order)
        if not self._is_watching:
            return request.take()
        discovery = self._discovery
        if discovery and is_second_order:
            discovery.sighting.obstacle = SECOND_ORDER
        elif discovery and not (kwargs.get("accumulate_grad") or discovery.is_in_model):  # there a fused loss may
            discovery.sighting.obstacle = ASKS_FOR_GRADIENTS
        listener = self._listener()
        with self.suspended():
            return listener.backward(request) if listener else request.take()


def _is_nested() -> bool:
    """Whether the step that calls a hook is inside another, as `super().step` is. Counting would miss a failure."""
    step = sys._getframe(2)
    frame = step.f_back
    while frame and frame.f_code is not step.f_code:
        frame = frame.f_back
    return frame is not None


def _nobody() -> None:
    return None
