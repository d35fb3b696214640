"""Sparing the Trainer's loop the work that would leave a GPU idle between short steps. No result changes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import recursively_apply, send_to_device
from torch import Tensor

from sweeper.kernels.host_values import sent
from sweeper.loops import eight_bit
from sweeper.loops.trainer.optimizers import optimizer_of
from sweeper.loops.trainer.wrapping import wrapped
from sweeper.models.traversal import RememberedParameters, quick_parameters


@contextmanager
def quick_loop(trainer: Any) -> Iterator[None]:
    """Trainer walks the model to count its weights for each batch, and twice a step to list them.

    That is a quarter of a short step. The model has the quick `parameters` only while no code of the user's can see it.
    """
    remembered = cache(RememberedParameters)
    until_step_end = ExitStack()

    @cache
    def flops_per_token(model: Any) -> int:
        return 6 * model.num_parameters(exclude_embeddings=True)

    def floating_point_ops(own: Callable[..., int], inputs: Any) -> int:
        model = trainer.model
        is_stock = own.__func__.__module__ == "transformers.trainer"  # type: ignore[attr-defined]
        if not (is_stock and "input_ids" in inputs and getattr(model, "main_input_name", None) == "input_ids"):
            return own(inputs)
        return inputs["input_ids"].numel() * flops_per_token(model)

    def with_quick_parameters(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with quick_parameters(trainer.model, remembered(trainer.model)):
            return own(*args, **kwargs)

    def before_zero_grad(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        control = own(*args, **kwargs)
        until_step_end.enter_context(quick_parameters(trainer.model, remembered(trainer.model)))
        return control

    def after_zero_grad(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        until_step_end.close()
        return own(*args, **kwargs)

    clips_in_loop = not hasattr(trainer, "_clip_grad_norm")  # as in transformers 4
    with (
        wrapped(trainer, "floating_point_ops", floating_point_ops),
        nullcontext() if clips_in_loop else wrapped(trainer, "_clip_grad_norm", with_quick_parameters),
        nullcontext() if clips_in_loop else wrapped(trainer, "_get_grad_norm", with_quick_parameters),
        wrapped(trainer.callback_handler, "on_optimizer_step", before_zero_grad),
        wrapped(trainer.callback_handler, "on_step_end", after_zero_grad),
        until_step_end,
    ):
        yield


@contextmanager
def quick_8_bit_steps(trainer: Any) -> Iterator[None]:
    """Join the launches of a bitsandbytes optimizer. Callbacks before and after its step see the library as it is."""
    stepping = ExitStack()
    joining = eight_bit.Joining()

    def before_step(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        control = own(*args, **kwargs)
        optimizer = optimizer_of(trainer)
        if eight_bit.can_join(optimizer):
            stepping.enter_context(joining.during_step(optimizer))
        return control

    def after_step(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        stepping.close()
        return own(*args, **kwargs)

    with (
        wrapped(trainer.callback_handler, "on_pre_optimizer_step", before_step),
        wrapped(trainer.callback_handler, "on_optimizer_step", after_step),
        stepping,
    ):
        yield


@contextmanager
def batches_on_host(trainer: Any) -> Iterator[None]:
    """While a rebatched step's batches are fetched. Reading them back from the GPU would wait for it."""
    resumed = trainer.accelerator.gradient_state.active_dataloader  # another one, in the epoch of a checkpoint
    with leaving_on_host(trainer.callback_handler.train_dataloader), leaving_on_host(resumed):
        yield


@contextmanager
def batches_known_on_host(trainer: Any, batches: Iterator[Any]) -> Iterator[Iterator[Any]]:
    """Yields the same batches on the same device, sent so that neither that nor reading them waits for the GPU."""
    loader = trainer.callback_handler.train_dataloader
    device = loader.device if isinstance(loader, DataLoaderShard) else None
    if not device:
        yield batches
        return
    with batches_on_host(trainer):
        yield (send_to_device(recursively_apply(sent, batch, device), device) for batch in batches)


def leaving_on_host(loader: Any) -> AbstractContextManager[Any]:
    """A block in which a loader of accelerate's leaves its batches on the host. One that broadcasts them cannot."""
    return patch.object(loader, "device", None) if isinstance(loader, DataLoaderShard) else nullcontext()


@contextmanager
def losses_filtered_on_device(trainer: Any) -> Iterator[None]:
    """Do the work of `logging_nan_inf_filter` without waiting for the GPU.

    The argument is off only while the loop reads it, so that callbacks and checkpoints see the script's own.
    """
    switched_off = ExitStack()

    def training_step(own: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        switched_off.close()
        loss = own(*args, **kwargs)
        if not (trainer.args.logging_nan_inf_filter and hasattr(trainer, "_tr_loss")):  # transformers 4 hides its sum
            return loss
        switched_off.enter_context(patch.object(trainer.args, "logging_nan_inf_filter", False))
        steps = 1 + trainer.state.global_step - trainer._globalstep_last_logged
        return torch.where(loss.isfinite(), loss, trainer._tr_loss.to(loss.device) / steps)

    def after_the_filter(own: Callable[..., int], inputs: Any) -> int:
        switched_off.close()
        return own(inputs)

    with (
        wrapped(trainer, "training_step", training_step),
        wrapped(trainer, "floating_point_ops", after_the_filter),
        switched_off,
    ):
        yield
