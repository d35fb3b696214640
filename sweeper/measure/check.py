"""Computing the one step on which a cell is compared with the reference."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from sweeper.errors import is_out_of_memory
from sweeper.measure.sketch import sketch
from sweeper.measure.training import Training
from sweeper.records.examples import Example
from sweeper.records.sketches import Sketches

RANDOMNESS = ("dropout", "pdrop", "layerdrop", "jitter")
SMALLEST_LOSS_SCALE = 1.0


def checked_step(training: Training, examples: list[Example]) -> Sketches:
    """The step goes through the setup's own batching and loss scaling. Its gradient is left in the weights."""
    batches = training.recipe.split(examples)
    with without_dropout(training.recipe.model):
        losses = training.backward(batches, by_token=True)
        while _overflowed(training):
            training.update()  # which skips the step and halves the scale, as in any fp16 run
            losses = training.backward(batches, by_token=True)

    by_example: dict[Example, torch.Tensor] = {}
    for batch, loss in zip(batches, losses, strict=True):
        assert loss.by_token is not None
        parts = loss.by_token.float().cpu().split([example.labels for example in batch])
        by_example.update(zip(batch, parts, strict=True))
    gradients = training.gradients()
    return Sketches(
        loss=sum(loss.share.item() for loss in losses),
        token_losses=np.concatenate([by_example[example].numpy() for example in examples]),
        gradients={
            name: sketch(name, gradients[name] if name in gradients else torch.zeros_like(weight))
            for name, weight in training.weights.items()
        },
        sizes={name: weight.numel() for name, weight in training.weights.items()},
    )


def checked_step_in_less_memory(training: Training, examples: list[Example]) -> tuple[Sketches, list[str]]:
    """For a twin, whose fp32 activations may not fit where its setup's do. Also says what it left out."""
    recipe, uncovered = training.recipe, list[str]()
    limit = min(recipe.setup.budget_tokens, sum(map(len, examples)))
    while True:
        try:
            return checked_step(training, examples), uncovered
        except Exception as error:
            if not is_out_of_memory(error) or limit < min(map(len, examples)):
                raise
        training.optimizer.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        limit //= 2
        recipe.limit_tokens(max(1, limit))
        uncovered = [f"for lack of memory, micro-batches were held to {limit:,} tokens or checkpointed"]


@contextmanager
def without_dropout(model: torch.nn.Module) -> Iterator[None]:
    """`eval()` would do more than this: some layers take another path under it."""
    rates = [
        (owner, name, value)
        for owner in (*model.modules(), model.config.get_text_config())  # type: ignore[operator, union-attr]
        for name, value in vars(owner).items()
        if isinstance(value, float) and any(word in name for word in RANDOMNESS)
    ]
    dropouts = (module for module in model.modules() if isinstance(module, torch.nn.modules.dropout._DropoutNd))
    rates += [(module, "p", module.p) for module in dropouts]
    for owner, name, _ in rates:
        setattr(owner, name, 0.0)
    try:
        yield
    finally:
        for owner, name, value in rates:
            setattr(owner, name, value)


def _overflowed(training: Training) -> bool:
    scaled = training.scaler.is_enabled() and training.scaler.get_scale() > SMALLEST_LOSS_SCALE
    return scaled and not all(gradient.isfinite().all() for gradient in training.gradients().values())
