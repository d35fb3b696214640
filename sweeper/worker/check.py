"""Computing a step on which a cell is compared with the reference."""

import math
from collections import ChainMap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from sweeper.records.sketches import BUCKETS, Sketches, Vector
from sweeper.setups.language import CausalLM
from sweeper.worker.routing import Routing
from sweeper.worker.sketch import sketch
from sweeper.worker.training import MicroBatch, Training, terms_of
from sweeper.workloads import noise

RANDOMNESS = ("dropout", "pdrop", "layerdrop", "jitter")
SMALLEST_LOSS_SCALE = 1.0


def checked_step(
    training: Training, examples: list[Any], routing: Routing | None = None, name: str = "", fill_tokens: int = 0
) -> Sketches:
    """The step goes through the setup's own batching and loss scaling. Its gradient is left in the weights.

    With `fill_tokens`, its examples are repeated until they fill a micro-batch to the brim, as one of a long run
    will. The mean of the copies is the mean of the examples, so the reference needs none.
    """
    step = examples * training.recipe.copies_to_fill(examples, fill_tokens) if fill_tokens else examples
    watch = partial(
        _Watched, training, examples, training.split(step, bool(fill_tokens)), terms_of(step), routing, name
    )
    with without_dropout(training.recipe.model):
        watched = watch()
        while _overflowed(training):
            training.discard()  # which halves the scale, as in any fp16 run
            watched = watch()

    gradients = training.gradients()
    sizes = {name: tensor.numel() for name, tensor in {**training.weights, **gradients}.items()}
    losses, terms, outputs = zip(*training.gather((watched.loss, watched.terms, watched.outputs)), strict=True)
    in_order = range(len(examples))
    by_layer = zip(*(ChainMap(*outputs).get(index, ()) for index in in_order), strict=True)
    return Sketches(
        loss=sum(losses),
        token_losses=np.concatenate([ChainMap(*terms)[index] for index in in_order]),
        gradients={
            name: sketch(name, gradients[name]) if name in gradients else np.zeros(min(size, BUCKETS))
            for name, size in sizes.items()
        },
        sizes=sizes,
        outputs=np.array([sketch("output", torch.from_numpy(np.concatenate(parts))) for parts in by_layer], np.float32),
    )


def rounding_noise(training: Training, examples: list[Any], sketches: Sketches) -> dict[str, float]:
    """How much of each gradient is rounding, as a share of the whole gradient's norm.

    The step is taken again with a third of the loss, which changes every rounding of the backward pass and no maths.
    """
    training.discard()
    with without_dropout(training.recipe.model):
        list(training.each_backward(training.split(examples), 3 * terms_of(examples)))
    whole = math.hypot(*(np.linalg.norm(gradient) for gradient in sketches.gradients.values())) or 1
    gaps = {name: 3 * sketch(name, third) - sketches.gradients[name] for name, third in training.gradients().items()}
    return {name: float(np.nan_to_num(np.linalg.norm(gap) / whole)) for name, gap in gaps.items()}


class _Watched:
    """One pass over a step, with what it shows of each example, however the examples were batched."""

    def __init__(
        self,
        training: Training,
        examples: list[Any],
        batches: list[MicroBatch],
        terms: int,
        routing: Routing | None,
        name: str,
    ) -> None:
        self.recipe = recipe = training.recipe
        self.loss = 0.0
        self.terms: dict[int, Vector] = {}  # by the example's place in the step
        self.outputs: dict[int, Vector] = {}  # a row for each layer, with one number a token
        self._places = {example: index for index, example in enumerate(examples)}
        self._seen: list[torch.Tensor] = []
        starts = dict(zip(examples, accumulate(map(len, examples), initial=0), strict=False))

        def before(batch: list[Any]) -> None:
            if routing and isinstance(recipe.task, CausalLM):
                places = np.concatenate([starts[example] + np.arange(len(example)) for example in batch])
                routing.expect(name, sum(map(len, examples)), places, recipe.task.real_rows(batch))

        with ExitStack() as stack:
            layers = recipe.task.layers(recipe.model) if isinstance(recipe.task, CausalLM) else []
            self._depth = len(layers)
            for layer in layers:
                stack.enter_context(layer.register_forward_hook(self._see))
            stack.callback(setattr, recipe.stand_ins, "watching", False)
            if routing:
                stack.callback(setattr, routing, "batch", None)
            recipe.stand_ins.watching = True
            for batch, loss in training.each_backward(batches, terms, True, before):
                self.loss += loss.share.item()
                self._file(batch, loss.terms)
                recipe.stand_ins.compare()

    def _see(self, layer: Any, args: Any, output: Any) -> None:
        if len(self._seen) == self._depth:  # transformers' checkpointing calls hooks again
            return
        hidden = (output[0] if isinstance(output, tuple) else output).detach()
        self._seen.append((hidden * _direction(hidden.shape[-1:], hidden.device)).sum(-1).flatten())

    def _file(self, batch: list[Any], terms: torch.Tensor | None) -> None:
        places = [self._places[example] for example in batch]
        parts = [torch.zeros(0)] * len(batch) if terms is None else terms.float().cpu().split([e.labels for e in batch])
        self.terms.update(zip(places, (part.numpy() for part in parts), strict=True))
        if isinstance(task := self.recipe.task, CausalLM) and self._seen:
            layers = torch.stack(self._seen).cpu()[:, task.real_rows(batch)].split(list(map(len, batch)), dim=1)
            self.outputs.update(zip(places, (part.numpy() for part in layers), strict=True))
        self._seen.clear()


@cache
def _direction(shape: torch.Size, device: torch.device) -> torch.Tensor:
    return noise.normal("outputs", shape, 1.0, device).float()


@contextmanager
def without_dropout(model: Any) -> Iterator[None]:
    """`eval()` would do more than this: some layers take another path under it."""
    configs = [model.config.get_text_config()] if hasattr(getattr(model, "config", None), "get_text_config") else []
    rates = [
        (owner, name, value)
        for owner in (*model.modules(), *configs)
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
