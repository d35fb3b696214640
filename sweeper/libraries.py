"""Telling the user's own code from that of the libraries, whose behaviour is known."""

from functools import partial
from types import MethodType

LIBRARIES = {"torch", "transformers", "peft", "trl", "accelerate", "bitsandbytes", "liger_kernel", "triton", "sweeper"}
HUB_KERNELS = ("kernels._internals.", "kernels.layer.")  # of Hugging Face's package; a user may have a kernels.py too


def module_of(code: object) -> str:
    """The name of the module in which a function, a class or an object's class was written.

    For a function it is read from the globals, since `functools.wraps` copies `__module__` from what it wraps.
    """
    if isinstance(code, partial):
        return module_of(code.func)
    if isinstance(code, MethodType):
        return module_of(code.__func__)
    scope = getattr(code, "__globals__", None)
    if isinstance(scope, dict):
        return str(scope.get("__name__") or scope.get("__package__"))
    kind = code if isinstance(code, type) else type(code)
    return kind.__module__


def package_of(code: object) -> str:
    return module_of(code).partition(".")[0]


def is_users(code: object, also_known: frozenset[str] = frozenset()) -> bool:
    """Whether it is not a library's, or is a library's decorator around code that is not."""
    if package_of(code) not in LIBRARIES | also_known and not module_of(code).startswith(HUB_KERNELS):
        return True
    decorated = getattr(code, "__dict__", {}).get("__wrapped__")
    return decorated is not None and is_users(decorated, also_known)
