"""Find the fastest training setup that still computes the same training step."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sweeper.integrations.api import apply as apply
    from sweeper.integrations.api import load_winner as load_winner
    from sweeper.integrations.mixin import WinnerMixin as WinnerMixin
    from sweeper.integrations.mixin import with_winner as with_winner
    from sweeper.workloads.task import Task as Task

__version__ = "0.1.0"

# Imported on first use: they need torch, and the command line must not.
_HOMES = {
    "Task": "workloads.task",
    "apply": "integrations.api",
    "load_winner": "integrations.api",
    "WinnerMixin": "integrations.mixin",
    "with_winner": "integrations.mixin",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sweeper' has no attribute {name!r}")
    return getattr(import_module(f"sweeper.{_HOMES[name]}"), name)
