"""Computing the steps on which a cell is compared with the reference."""

import math
from collections import ChainMap
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from sweeper.kernels import noise
from sweeper.kernels.shards import Shard
from sweeper.kernels.varlen import CUDNN_SHORTEST
from sweeper.records import BUCKETS, Example, Sketches, Vector
from sweeper.worker import arrangements
from sweeper.worker.randomness import without_dropout
from sweeper.worker.routing import Routing
from sweeper.worker.sketch import sketch
from sweeper.worker.training import DummyBatch, MicroBatch, Training, terms_of
from sweeper.workloads.applied import AppliedSetup

SMALLEST_LOSS_SCALE = 1.0
# Of the examples in the leak test: long enough for every kernel to take part, and no multiple of any tile size.
LEAK_LENGTHS = (CUDNN_SHORTEST + 53, 149, 67)
# Without a leak, a neighbour is computed from the same numbers in the same order. But an expert's batch changes with
# the other examples' routing, and with it the rounding: so many epsilons are allowed there.
LEAK_TOLERANCE, EXPERTS_EPSILONS = 1e-7, 4


def checked_step(
    training: Training,
    examples: list[Any],
    routing: Routing | None = None,
    name: str = "",
    arrange: arrangements.Arrangement = arrangements.fastest,
) -> Sketches:
    """Run a step through the setup's own batching and loss scaling, and sketch it. The weights keep its gradient."""
    batches = arrange(training, examples)
    terms = sum(training.gather(sum(terms_of(batch) for batch in batches if not isinstance(batch, DummyBatch))))
    record = partial(_RecordedPass, training, examples, batches, terms, routing, name)
    with without_dropout(training.applied.model):
        recorded = record()
        while _overflowed(training):
            training.discard()  # which halves the scale, as in any fp16 run
            recorded = record()

    gradients = training.gradients()
    sizes = {name: tensor.numel() for name, tensor in (training.original_weights() | gradients).items()}
    losses, by_token, outputs = zip(*training.gather((recorded.loss, recorded.terms, recorded.outputs)), strict=True)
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


def rounding_noise(training: Training, examples: list[Any], sketches: Sketches) -> dict[str, float]:
    """How much of each gradient is rounding noise, as a share of the whole gradient's norm.

    The step is taken again with a third of the loss, which changes every rounding of the backward pass and no maths.
    """
    training.discard()
    with without_dropout(training.applied.model):
        list(training.each_backward(training.split(examples), 3 * terms_of(examples)))
    whole = math.hypot(*(np.linalg.norm(gradient) for gradient in sketches.gradients.values())) or 1
    gaps = {name: 3 * sketch(name, third) - sketches.gradients[name] for name, third in training.gradients().items()}
    return {name: float(np.nan_to_num(np.linalg.norm(gap) / whole)) for name, gap in gaps.items()}


def packing_leak(applied: AppliedSetup, examples: list[Example], has_experts: bool) -> str | None:
    """Change each example of a packed row in turn, on the cell's own kernels, and say if another's losses move."""

    def losses(row: list[Example]) -> tuple[torch.Tensor, ...]:
        with without_dropout(applied.model):  # with gradients on, or compiled layers would run other code
            terms = applied.loss(row, 1, detailed=True).terms
        return () if terms is None else terms.split([example.labels for example in row])

    longest_first = sorted(examples, key=len, reverse=True)
    row = [Example.all_labelled(each.ids[:length]) for each, length in zip(longest_first, LEAK_LENGTHS, strict=False)]
    rounding = EXPERTS_EPSILONS * torch.finfo(applied.setup.precision.torch_dtype).eps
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

    def __init__(
        self,
        training: Training,
        examples: list[Any],
        batches: list[MicroBatch],
        terms: int,
        routing: Routing | None,
        name: str,
    ) -> None:
        self.applied = applied = training.applied
        self.loss = 0.0
        self.terms: dict[int, Vector] = {}  # by the example's place in the step
        self.outputs: dict[int, Vector] = {}  # one row per layer, with one number per token
        self._places = {example: index for index, example in enumerate(examples)}
        self._seen: list[torch.Tensor] = []
        starts = dict(zip(examples, accumulate(map(len, examples), initial=0), strict=False))

        def before(batch: list[Any]) -> None:
            if routing and (rows := applied.task.token_positions(batch)) is not None:
                known = [example for example in batch if example in starts]  # fillers are not, and come first
                places = np.concatenate([starts[example] + np.arange(len(example)) for example in known])
                routing.expect(name, sum(map(len, examples)), places, rows[-len(places) :])

        with ExitStack() as stack:
            layers = training.traced_layers(examples)
            self._depth = len(layers)
            for layer in layers:
                stack.enter_context(layer.register_forward_hook(self._project))
            stack.callback(setattr, applied.checks, "recording", False)
            if routing:
                stack.callback(setattr, routing, "batch", None)
            applied.checks.recording = True
            for batch, loss in training.each_backward(batches, terms, True, before):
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
        if len(self._seen) == self._depth and {len(each) for each in self._seen} == {self.applied.tokens(batch)}:
            rows = self.applied.task.token_positions(batch)
            keep(self.outputs, torch.stack(self._seen).cpu()[:, rows].split(list(map(len, batch)), dim=1))
        self._seen.clear()


@cache
def _direction(shape: torch.Size, device: torch.device) -> torch.Tensor:
    return noise.normal("outputs", shape, 1.0, device).float()


def _overflowed(training: Training) -> bool:
    scaled = training.scaler.is_enabled() and training.scaler.get_scale() > SMALLEST_LOSS_SCALE
    return scaled and any(Shard.of(gradient).anywhere(_not_finite) for gradient in training.gradients().values())


def _not_finite(values: torch.Tensor) -> torch.Tensor:
    return ~values.isfinite()
