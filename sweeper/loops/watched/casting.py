"""Putting the models of a script's own loop into the precision of an untimed cell."""

from dataclasses import replace
from typing import Any

import torch
from accelerate.utils import convert_to_fp32

from sweeper.loops import commands
from sweeper.loops.watched.models import Model
from sweeper.options.precision import Precision
from sweeper.options.setup import Setup
from sweeper.shadow import install
from sweeper.shadow.copying import uncompiled


def cast(models: list[Model], optimizers: list[Any], setup: Setup, own: Precision, is_plain: bool) -> list[Model]:
    """`own` is the script's precision. A cell that `is_plain` also loses the script's speed-ups."""
    keeps_precision = setup.precision.dtype is own.dtype and not setup.precision.exact
    for model in models:
        root = uncompiled(model.entry)
        applied = install.bare(root, install.only(setup, ["attention"]), keep_trainable=True, probes_precision=False)
        if not keeps_precision:
            applied.apply("precision", setup.precision)
            commands.replace_autocast(root, applied)
        if setup.precision.exact:
            root.register_forward_pre_hook(_upcast_inputs, with_kwargs=True)
        if is_plain:
            applied.causal_lm &= install.reads_tokens(applied.model)
            commands.drop_speed_ups(applied)
    if not setup.precision.exact:
        return models
    for optimizer in optimizers:  # whose state has the weights' earlier dtypes
        optimizer.state.clear()
    _switch_autocast_off()
    return [replace(model, ambient=None) for model in models]


def _upcast_inputs(_: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    return convert_to_fp32((args, kwargs))


def _switch_autocast_off() -> None:
    """Switch autocast off for the rest of the process, since the script's loss may be inside its block too."""
    own = torch.autocast.__enter__

    def enter(self: Any) -> Any:
        self._enabled = False
        return own(self)

    torch.autocast.__enter__ = enter  # type: ignore[method-assign]
