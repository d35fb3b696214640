"""Making the steps of a script's own loop the same in every cell, although none of them can be taken twice."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from sweeper.models.traversal import optimized_weights

DRAWS = ("randn", "randn_like", "rand", "rand_like")
LOSS_SCALE = 1024.0  # at most; a step that overflows is skipped, and only in the cells that compute in fp16


class Holding:
    """Takes back each update, until `close`. Real ones differ between cells, and Adam magnifies that."""

    def __init__(self) -> None:
        self._before: dict[int, list[tuple[Tensor, Tensor]]] = {}  # by optimizer
        self._hooks = register_optimizer_step_pre_hook(self._note), register_optimizer_step_post_hook(self._restore)
        own = torch.amp.GradScaler._lazy_init_scale_growth_tracker

        def start_low(scaler: Any, device: torch.device) -> None:
            scaler._init_scale = min(scaler._init_scale, LOSS_SCALE)
            own(scaler, device)

        self._scale = patch.object(torch.amp.GradScaler, "_lazy_init_scale_growth_tracker", start_low)
        self._scale.start()

    def close(self) -> None:
        self._scale.stop()
        for hook in self._hooks:
            hook.remove()

    def _note(self, optimizer: Any, *_: Any) -> None:
        if id(optimizer) not in self._before:  # a subclass's step may call that of its base
            self._before[id(optimizer)] = [
                (each, each.detach().to("cpu", copy=True)) for each in optimized_weights(optimizer)
            ]

    @torch.no_grad()
    def _restore(self, optimizer: Any, *_: Any) -> None:
        for weight, values in self._before.get(id(optimizer), ()):
            weight.copy_(values)

    def forget(self) -> None:
        """Call after changing the weights on purpose."""
        self._before = {}


@contextmanager
def same_noise(seed: int) -> Iterator[None]:
    """The block of a checked step. What a generator gives depends on the dtype, so noise is drawn in fp32."""
    torch.manual_seed(seed)
    with ExitStack() as stack:
        for name in DRAWS:
            stack.enter_context(patch.object(torch, name, partial(_in_fp32, getattr(torch, name))))
        yield


def _in_fp32(draw: Callable[..., Tensor], /, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Tensor:
    dtype = dtype or (args[0].dtype if args and isinstance(args[0], Tensor) and args[0].is_floating_point() else None)
    if dtype in (torch.bfloat16, torch.float16):
        return draw(*args, dtype=torch.float32, **kwargs).to(dtype)
    return draw(*args, dtype=dtype, **kwargs)
