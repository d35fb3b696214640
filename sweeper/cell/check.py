"""Computing the steps on which a cell is compared with the reference."""

from collections import ChainMap
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from sweeper.cell.loop import Arrangement, DummyBatch, Loop, MicroBatch, terms_of
from sweeper.cell.sketch import sketch
from sweeper.judge import distances
from sweeper.kernels import noise
from sweeper.kernels.shards import Shard
from sweeper.kernels.varlen import CUDNN_SHORTEST
from sweeper.models.dropout import without_dropout
from sweeper.records import BUCKETS, Example, Sketches, Vector

SMALLEST_LOSS_SCALE = 1.0
# Of the examples in the leak test: long enough for every kernel to take part, and no multiple of any tile size.
LEAK_LENGTHS = (CUDNN_SHORTEST + 53, 149, 67)
LEAST_NEIGHBOUR = 13  # tokens, where the token budget leaves no room for those lengths
# Without a leak, a neighbour is computed from the same numbers in the same order. But an expert's batch changes with
# the other examples' routing, and with it the rounding: so many epsilons are allowed there.
LEAK_TOLERANCE = 1e-7
EXPERTS_EPSILONS = 4


def checked_step(loop: Loop, examples: list[Any], arrange: Arrangement | None = None) -> Sketches:
    """Run a step through the setup's own batching and loss scaling, and sketch it. The weights keep its gradient."""
    batches = (arrange or loop.split)(examples)
    terms = sum(loop.gather(sum(terms_of(batch) for batch in batches if not isinstance(batch, DummyBatch))))
    record = partial(_RecordedPass, loop, examples, batches, terms)
    with without_dropout(loop.model):
        recorded = record()
        while _overflowed(loop):
            loop.discard()  # which halves the scale, as in any fp16 run
            recorded = record()

    gradients = loop.gradients()
    sizes = {name: tensor.numel() for name, tensor in (loop.original_weights() | gradients).items()}
    losses, by_token, outputs = zip(*loop.gather((recorded.loss, recorded.terms, recorded.outputs)), strict=True)
    by_layer = zip(*_in_order(outputs, len(examples)), strict=True)
    return Sketches(
        loss=sum(losses),
        token_losses=np.concatenate([np.zeros(0, np.float32), *_in_order(by_token, len(examples))]),
        gradients={
            name: sketch(name, gradients[name]) if name in gradients else np.zeros(min(size, BUCKETS))
            for name, size in sizes.items()
        },
        sizes=sizes,
        outputs=np.array([sketch("output", torch.from_numpy(np.concatenate(parts))) for parts in by_layer], np.float32),
    )


def _in_order(by_rank: Sequence[dict[int, Vector]], count: int) -> list[Vector]:
    """Each example's record, or none at all if one is missing."""
    records = ChainMap(*by_rank)
    return [records[index] for index in range(count)] if len(records) == count else []


def rounding_noise(loop: Loop, examples: list[Any], sketches: Sketches) -> dict[str, float]:
    """How much of each gradient is rounding noise, as a share of the whole gradient's norm.

    The step is taken again with a third of the loss, which changes every rounding of the backward pass and no maths.
    """
    loop.discard()
    with without_dropout(loop.model):
        list(loop.each_backward(loop.split(examples), 3 * terms_of(examples)))
    again = {name: 3 * sketch(name, third) for name, third in loop.gradients().items()}
    return distances.rounding_noise(again, sketches.gradients)


def packing_leak(loop: Loop, examples: list[Example], has_experts: bool) -> str | None:
    """Change each example of a packed row in turn, on the cell's own kernels, and say if another's losses move."""

    def losses(row: list[Example]) -> tuple[torch.Tensor, ...]:
        # With gradients on, or compiled layers would run other code. Unshared, or a change would move the others.
        with without_dropout(loop.model), loop.applied.unshared():
            terms = loop.model_loss(row).terms
        return () if terms is None else terms.split([example.labels for example in row])

    row: list[Example] = []
    for example, length in zip(sorted(examples, key=len, reverse=True), LEAK_LENGTHS, strict=False):
        room = max(LEAST_NEIGHBOUR, (loop.applied.budget - sum(map(len, row))) // 2) if row else length
        row.append(Example.all_labelled(example.ids[: min(length, room)]))
    rounding = EXPERTS_EPSILONS * torch.finfo(loop.applied.setup.precision.torch_dtype).eps
    before = losses(row)
    for changed, example in enumerate(row):
        other = Example((example.ids + 1) % (example.ids.max() + 2) // 2, example.labelled)
        after = losses([*row[:changed], other, *row[changed + 1 :]])
        for index, (was, now) in enumerate(zip(before, after, strict=True)):
            moved = ((now - was).norm() / was.norm()).item()
            if index != changed and moved > (rounding if has_experts else LEAK_TOLERANCE):
                return f"packed examples leak: changing one moved its neighbour's losses by {moved:.2g}"
    return None


class _RecordedPass:
    """One pass over a step, with each example's losses and layer outputs, however the examples were batched."""

    def __init__(self, loop: Loop, examples: list[Any], batches: list[MicroBatch], terms: int) -> None:
        self.applied = applied = loop.applied
        self.loss = 0.0
        self.terms: dict[int, Vector] = {}  # by the example's place in the step
        self.outputs: dict[int, Vector] = {}  # one row per layer, with one number per token
        self._places = {example: index for index, example in enumerate(examples)}
        self._seen: list[torch.Tensor] = []
        with ExitStack() as stack:
            layers = loop.traced_layers(examples)
            self._depth = len(layers)
            for layer in layers:
                stack.enter_context(layer.register_forward_hook(self._project))
            stack.callback(setattr, applied.checks, "recording", False)
            applied.checks.recording = True
            for batch, loss in loop.each_backward(batches, terms, detailed=True):
                self.loss += loss.share.item()
                self._store(batch, loss.terms)
                applied.checks.compare()

    def _project(self, layer: Any, args: Any, output: Any) -> None:
        if len(self._seen) == self._depth:  # transformers' checkpointing calls hooks again
            return
        hidden = (output[0] if isinstance(output, tuple | list) else output).detach()
        self._seen.append((hidden * _direction(hidden.shape[-1:], hidden.device)).sum(-1).flatten())

    def _store(self, batch: list[Any], terms: torch.Tensor | None) -> None:
        def keep(records: dict[int, Vector], parts: Sequence[torch.Tensor]) -> None:
            pairs = zip(batch, parts, strict=True)
            records.update((self._places[example], part.numpy()) for example, part in pairs if example in self._places)

        if terms is not None:
            keep(self.terms, terms.float().cpu().split([example.labels for example in batch]))
        # A patch that pads or unpads its input has moved the tokens to other positions.
        if (
            self._seen
            and len(self._seen) == self._depth
            and {len(each) for each in self._seen} == {self.applied.tokens(batch)}
        ):
            rows = self.applied.task.token_positions(batch)
            keep(self.outputs, torch.stack(self._seen).cpu()[:, rows].split(list(map(len, batch)), dim=1))
        self._seen.clear()


@cache
def _direction(shape: torch.Size, device: torch.device) -> torch.Tensor:
    return noise.normal("outputs", shape, 1.0, device).float()


def _overflowed(loop: Loop) -> bool:
    scaled = loop.scaler.is_enabled() and loop.scaler.get_scale() > SMALLEST_LOSS_SCALE
    return scaled and any(Shard.of(gradient).anywhere(_not_finite) for gradient in loop.gradients().values())


def _not_finite(values: torch.Tensor) -> torch.Tensor:
    return ~values.isfinite()
