"""Find the fastest training setup that still computes the same training step."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sweeper.loops.plain import apply as apply
    from sweeper.loops.trainer.mixin import WinnerMixin as WinnerMixin
    from sweeper.loops.trainer.mixin import with_winner as with_winner
    from sweeper.notebook import auto as auto
    from sweeper.options.base import Export as Export
    from sweeper.options.base import Option as Option
    from sweeper.python_call import sweep as sweep
    from sweeper.records.winners import load_winner as load_winner
    from sweeper.workloads.task import Task as Task

__version__ = "0.1.0"

# Imported on first use: most need torch, and the command line must not.
_MODULES = {
    "apply": "loops.plain",
    "auto": "notebook",
    "load_winner": "records.winners",
    **dict.fromkeys(("WinnerMixin", "with_winner"), "loops.trainer.mixin"),
    **dict.fromkeys(("Export", "Option"), "options.base"),
    "sweep": "python_call",
    "Task": "workloads.task",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'sweeper' has no attribute {name!r}")
    return getattr(import_module(f"sweeper.{_MODULES[name]}"), name)
