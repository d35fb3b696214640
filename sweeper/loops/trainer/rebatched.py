"""The rebatched step: a stock trainer's examples, split the winner's way, on a token-mean cross entropy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from accelerate.utils import send_to_device
from torch import Tensor

from sweeper.batching.examples import FILLER, collated_like, examples_in
from sweeper.batching.inputs import layout_of
from sweeper.batching.layout import NotUnderstood
from sweeper.batching.shortening import EXAMPLE_TOKENS, short_examples
from sweeper.batching.unpadding import Packing
from sweeper.cell.sketch import sketch
from sweeper.kernels import cross_entropy
from sweeper.loops.trainer import balancing
from sweeper.loops.trainer.metrics import TokenMetrics, metrics_restored
from sweeper.models.structure import rope_settings
from sweeper.records import Example
from sweeper.runtime import ranks
from sweeper.shadow.install import unwrapped
from sweeper.shadow.observing import Backward, Outputs, Subject
from sweeper.workloads.applied import AppliedSetup, backward_on_this_thread

Step = list[list[Example]]  # the examples of each of the trainer's batches


def read(batches: Sequence[Any], model: Any) -> Step:
    config = unwrapped(model).config.get_text_config()
    has_rope = bool(rope_settings(config))
    return [examples_in(batch, has_rope) for batch in batches]


def labelled(step: Step) -> list[Example]:
    return [example for batch in step for example in batch if example.labels]


def run(
    trainer: Any, applied: AppliedSetup, step: Step, divisor: Any, backward: Backward, metrics: TokenMetrics | None
) -> Tensor:
    """The forward and backward passes over one rank's examples. Returns their loss, scaled as the trainer's is.

    `divisor` is the trainer's own count of the step's labels.
    """
    processes = trainer.accelerator.num_processes if trainer.args.average_tokens_across_devices else 1
    routers = balancing.Balancing(trainer, applied.model, step, processes) if balancing.is_on(trainer) else None
    if routers and not applied.setup.packed:
        raise NotUnderstood(balancing.DEPENDS_ON_BATCH)
    observe = partial(metrics.observe, applied.token_metrics or cross_entropy.token_metrics) if metrics else None
    if applied.scaler and applied.scaler.is_enabled():
        applied.scaler = trainer.accelerator.scaler
    total = torch.zeros((), device=applied.device)
    for batch in routers.split(applied.budget) if routers else applied.split(labelled(step)):
        applied.on_logits = observe
        try:
            with routers.watching() if routers else nullcontext():
                share = applied.loss(batch, float(divisor) / processes).share  # type: ignore[arg-type]
        finally:
            applied.on_logits = None  # a recomputed chunk is not seen twice
        if routers:
            share = share + routers.share(batch, layout_of(batch, applied).tokens)
        with backward_on_this_thread():
            backward(share)
        total += share.detach()
    if routers and metrics:
        metrics.balancing += routers.losses
    return total


def as_trainers_batches(batches: list[list[Example]], packed: bool) -> list[dict[str, Tensor]]:
    """Under FSDP the winner's micro-batches go through the trainer's own step, which gathers the head.

    Every rank takes part in each gather, so those with fewer micro-batches add fillers.
    """
    fillers = [[FILLER]] * (max(ranks.gather(len(batches))) - len(batches))
    keys = {"input_ids", "labels", "position_ids" if packed else "attention_mask"}
    return [collated_like(keys, batch) for batch in batches + fillers]


def average_gradients(weights: list[Tensor]) -> None:
    """What DDP would do, had our loss gone through its forward pass. A gradient that no rank has stays None."""
    used = torch.tensor([weight.grad is not None for weight in weights], device=weights[0].device).int()
    dist.all_reduce(used)
    works = []
    for weight, count in zip(weights, used.tolist(), strict=True):
        if count:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.div_(dist.get_world_size())
            works.append(dist.all_reduce(weight.grad, async_op=True))
    for work in works:
        work.wait()


@dataclass
class StepTrial:
    """The rebatched step against the stock trainer's, on two batches of unequal size: a mean of their means would show.

    The stock step is a library's code, with no effect but its metrics.
    """

    trainer: Any
    stock_step: Callable[..., Tensor]
    keys: set[str]  # of the trainer's batches
    examples: list[Example]
    sharded: bool
    metric_names: set[str]  # is filled with those that the stock step records
    most_tokens: tuple[int, ...] = EXAMPLE_TOKENS

    def run(self, subject: Subject, backward: Backward) -> Outputs:
        examples = short_examples(self.examples, self.most_tokens)
        step = [examples[:2], examples[2:]]
        divisor = torch.tensor(sum(example.labels for example in examples), device=subject.applied.device)
        applied = subject.applied
        with balancing.amplified(self.trainer, applied.model):
            if not subject.is_twin:
                with subject.as_written():
                    total = self._stock(subject, [collated_like(self.keys, each) for each in step], divisor, backward)
            elif self.sharded:
                batches = as_trainers_batches(applied.split(examples), applied.setup.packed)
                with subject.unpadding.handling(Packing.all):
                    total = self._stock(subject, batches, divisor, backward)
            else:
                total = run(self.trainer, applied, step, divisor, backward, metrics=None)
        return Outputs({"the loss": sketch("loss", total)})

    def smaller(self) -> "StepTrial | None":
        if self.most_tokens != EXAMPLE_TOKENS:
            return None
        return replace(self, most_tokens=tuple(tokens // 8 for tokens in EXAMPLE_TOKENS))

    def _stock(self, subject: Subject, batches: list[Any], divisor: Tensor, backward: Backward) -> Tensor:
        device = subject.applied.device
        total = torch.zeros((), device=device)
        with _isolated(self.trainer, len(batches), backward):
            for batch in batches:
                total += self.stock_step(subject.root, send_to_device(deepcopy(batch), device), divisor)
            self.metric_names.update(getattr(self.trainer, "_metrics", {}).get("train", ()))
        return total


@contextmanager
def _isolated(trainer: Any, micro_batches: int, backward: Backward) -> Iterator[None]:
    """The trainer, cut off from its optimizer, its metrics and the other ranks."""

    def alone(value: Any, *_: Any, **__: Any) -> Any:
        return value

    replaced = {
        trainer: {"optimizer": None, "current_gradient_accumulation_steps": micro_batches},
        trainer.accelerator: {"backward": backward, "gather": alone, "gather_for_metrics": alone},
    }
    with ExitStack() as stack:
        stack.enter_context(metrics_restored(trainer))
        for owner, attributes in replaced.items():
            stack.enter_context(patch.dict(vars(owner), attributes))
        yield
