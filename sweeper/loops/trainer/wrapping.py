"""Wrapping a trainer's methods for the length of one `train()`. Its class and its attributes are its own afterwards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import update_wrapper
from typing import Any

import transformers

from sweeper import versions
from sweeper.errors import BadInput


class _Wrapper:
    def __init__(self, wrapper: Callable[..., Any], method: Callable[..., Any]) -> None:
        self.wrapper: Callable[..., Any] | None = wrapper
        self.method = method
        update_wrapper(self, method, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.wrapper:
            return self.method(*args, **kwargs)
        return self.wrapper(self.method, *args, **kwargs)


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """In this block, a call of the method goes to `wrapper`, with the method itself as its first argument."""
    require(owner, name)
    was_attribute = name in vars(owner)
    ours = _Wrapper(wrapper, getattr(owner, name))
    setattr(owner, name, ours)
    try:
        yield
    finally:
        ours.wrapper = None  # the script may have wrapped it meanwhile, and then keeps calling it
        if vars(owner).get(name) is ours:
            setattr(owner, name, ours.method)
            if not was_attribute:
                delattr(owner, name)


def unwrapped_method(method: Any) -> Any:
    while isinstance(method, _Wrapper):
        method = method.method
    return method


def require(owner: Any, *names: str) -> None:
    """Refuse a version of transformers that has renamed one of these, so that nothing silently does nothing."""
    for name in names:
        if not hasattr(owner, name):
            raise BadInput(
                f"sweeper needs {type(owner).__name__}.{name}, which transformers {transformers.__version__} lacks. "
                f"Install a version that sweeper was tested with: pip install 'transformers=={versions.NEWEST_TESTED}'"
            )
