"""A winner in a loop of the user's own, which takes its micro-batches and its losses from `sweeper.apply`."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import patch
from weakref import WeakValueDictionary

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.autograd import Variable
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from sweeper import versions
from sweeper.batching.examples import FILLER, collated_like
from sweeper.batching.shortening import EXAMPLE_TOKENS, short_examples
from sweeper.cell.sketch import sketch
from sweeper.errors import BadInput, Unsupported
from sweeper.kernels.generators import Generators
from sweeper.loops.applied import Applied
from sweeper.loops.differences import warn_of_differences
from sweeper.models.structure import rope_switch
from sweeper.options.offload.optimizer import OffloadedOptimizer, offloaded
from sweeper.options.precision import Dtype
from sweeper.records import Example, Winner
from sweeper.records.winners import WinnerOrPath, load_winner
from sweeper.runtime import ranks
from sweeper.shadow import install, sharding
from sweeper.shadow.dispatch import Dispatcher
from sweeper.shadow.observing import Backward, Outputs, Subject
from sweeper.shadow.patching import apply_patch
from sweeper.shadow.recovery import recovering
from sweeper.shadow.shadow import Shadow, Terms
from sweeper.workloads.applied import busy_tokens

OUR_LOSS = "our loss"  # the kind of work that the shadow is checked on

_IN_USE = WeakValueDictionary[int, "PlainLoop"]()  # by the id of its model


class MicroBatch(list[Example]):
    step_labels: int  # the labelled tokens of its whole step
    is_last = True  # of its step


class PlainLoop(Applied):
    """What `sweeper.apply` returns. Only `loss`, and the backward pass of its result, run under the setup."""

    def __init__(self, model: Any, winner: Winner) -> None:
        self._ddp = model if isinstance(model, DistributedDataParallel) else None
        self.model = model.module if self._ddp else model
        device = install.device_of(self.model)
        super().__init__(winner.setup, device)
        self.winner = winner
        self.scaler = torch.amp.GradScaler(device.type, enabled=winner.setup.precision.dtype is Dtype.fp16)
        self.shadow = Shadow(self.model, Terms(winner.setup, self.say, winner.check, winner.asks_for_precision))
        self._dispatcher = Dispatcher(self.shadow, recovers=False)
        self._offloaded: list[OffloadedOptimizer] = []
        self._backward = ExitStack()  # the shadow's step, while a backward pass runs
        self._has_computed = False
        self._busy_tokens = busy_tokens(install.LoadedModel().layers(install.unwrapped(self.model)), device)

    def prepare(self, optimizer: Optimizer) -> Optimizer:
        """Keep this optimizer's state on the host, if the winner does. Call it before loading a checkpoint's state."""
        if self._offloads:
            try:
                self._offloaded.append(offloaded(optimizer))
            except Unsupported as error:
                raise BadInput(f"The winner cannot be applied to this optimizer: {error}.") from error
        return optimizer

    def split(self, examples: Iterable[Mapping[str, Any]]) -> list[MicroBatch]:
        """One optimizer step's micro-batches. An example has unpadded `input_ids`, and `labels` if not all count."""
        step = [example for example in map(_example, examples) if example.labels]
        setup = self.shadow.setup
        batches: list[list[Example]] = []
        if step:
            switch = rope_switch(install.unwrapped(self.model))
            batches = setup.batching.split(step, setup.budget_tokens, self._busy_tokens, False, switch)
        if sharding.is_sharded(self.model):  # every rank takes part in each gather of a weight
            batches += [[FILLER]] * (max(ranks.gather(len(batches))) - len(batches))
        elif self._ddp and not batches:
            batches = [[FILLER]]
        micro_batches = [MicroBatch(batch) for batch in batches]
        for batch in micro_batches:
            batch.step_labels = max(1, sum(example.labels for example in step))
            batch.is_last = batch is micro_batches[-1]
        return micro_batches

    def loss(self, batch: MicroBatch) -> Tensor:
        """The micro-batch's share of the step's mean loss: call backward on each share, then step once."""
        if self._offloads and not self._offloaded and torch.is_grad_enabled():
            raise BadInput("This winner offloads the optimizer's state. Pass the optimizer to applied.prepare().")
        self._backward.close()  # which a failed backward pass has left open
        if not self._ddp:
            share = self._share(batch)
        else:
            # DDP has to see the forward pass, and exchanges gradients in the backward pass of the last.
            syncing = nullcontext() if batch.is_last else self._ddp.no_sync()
            with syncing, patch.object(self._ddp, "_run_ddp_forward", partial(self._share, batch)):
                share = self._ddp()
        if share.grad_fn:
            share.grad_fn.register_prehook(self._enter_backward)
        self.proofs = self.shadow.proofs
        self.report(self.shadow.left_out | self._dispatcher.left_out, expected={})
        return share

    def undo(self) -> None:
        self._backward.close()
        self.shadow.release()
        for each in self._offloaded:
            each.wanted = False
        _IN_USE.pop(id(self._ddp or self.model), None)

    @property
    def _offloads(self) -> bool:
        return self.winner.setup.offload.of_optimizer and not sharding.is_sharded(self.model)

    def _share(self, batch: MicroBatch) -> Tensor:
        if not torch.is_grad_enabled():  # evaluation is no training step
            return _own_loss(self.model, batch, batch.step_labels)
        with self.shadow.active():
            self.shadow.refresh()
            if self.shadow.in_place:
                return self._share_under_fsdp(batch)
            generators = Generators(install.device_of(self.model))
            return recovering([self.shadow], partial(self._checked_share, batch), generators.restore, "A forward pass")

    def _checked_share(self, batch: MicroBatch) -> Tensor:
        shadow = self.shadow
        found = shadow.verdict(OUR_LOSS)
        if not found and any(example.labels for example in batch):
            found = shadow.admit(OUR_LOSS, _LossTrial(list(batch)), max(map(len, batch)), rebatches=True)
            if found.failure and found.differs and not self._has_computed:
                shadow.release()
                raise BadInput(
                    f"The winner's loss is not that of this model's forward(labels=...): {found.failure}. "
                    "In a Trainer, sweeper.with_winner keeps the model's own loss."
                )
        self._has_computed = True
        if found and found.failure and not (shadow.stopped or found.inconclusive):
            self.say(f"Losses come from the model's own forward pass, one example at a time: {found.failure}.")
        if not (found and shadow.live) or found.failure:
            return _own_loss(self.model, batch, batch.step_labels)
        shadow.used = True
        live = shadow.live
        live.applied.scaler = self.scaler
        shares = [
            live.applied.loss(part, batch.step_labels).share for part in _refitted(batch, live.applied, self.winner)
        ]
        share = torch.stack(shares).sum() if len(shares) > 1 else shares[0]
        live.mirror.push()
        live.mirror.pin([share])
        return share

    def _share_under_fsdp(self, batch: MicroBatch) -> Tensor:
        """FSDP gathers the head only inside the model's forward pass, so the loss is the model's own."""
        keys = {"input_ids", "labels", "attention_mask"}  # a packed setup removes the padding inside the backbone
        inputs = send_to_device(collated_like(keys, batch), install.device_of(self.model))
        self._dispatcher.trusts_loss = True
        self._dispatcher.lost_padding_was_read()  # which forgets the last micro-batch
        with self._dispatcher.dispatching():
            return self.model(**inputs, use_cache=False, num_items_in_batch=batch.step_labels).loss

    def _enter_backward(self, _: object) -> None:
        """The user calls `backward` themselves, and a recomputed layer needs the setup's switches and edits too."""
        self._backward.enter_context(self.shadow.active())
        Variable._execution_engine.queue_callback(self._backward.close)


@dataclass
class _LossTrial:
    """Our loss of a few short examples, against the model's own `forward(labels=...)` on each."""

    examples: list[Example]
    most_tokens: tuple[int, ...] = EXAMPLE_TOKENS

    def run(self, subject: Subject, backward: Backward) -> Outputs:
        examples = short_examples(self.examples, self.most_tokens)
        labels = sum(example.labels for example in examples)
        total = torch.zeros((), device=subject.applied.device)
        for batch in [examples] if subject.is_twin else [[example] for example in examples]:
            if subject.is_twin:
                share = subject.applied.loss(batch, labels).share
            else:
                with subject.as_written():
                    share = _own_loss(subject.root, batch, labels)
            backward(share)
            total += share.detach()
        return Outputs({"the loss": sketch("loss", total)})

    def smaller(self) -> "_LossTrial | None":
        if self.most_tokens != EXAMPLE_TOKENS:
            return None
        return replace(self, most_tokens=tuple(tokens // 8 for tokens in EXAMPLE_TOKENS))


def apply(model: Any, winner: WinnerOrPath, add_adapter: Callable[[Any], Any] | None = None) -> PlainLoop:
    """Train a transformers causal LM under a winner, in a loop of your own. The model itself stays as it is.

    It may have its adapters already, unless the winner has a patch: then `add_adapter(model)` adds them afterwards.
    """
    versions.require_supported()
    winner = load_winner(winner)
    inner = model.module if isinstance(model, DistributedDataParallel) else model
    if getattr(getattr(inner, "active_peft_config", None), "is_prompt_learning", False):
        raise BadInput("Prompt tuning acts outside the model, where a winner's loss would go around it.")
    if winner.workload.own_task:
        raise BadInput(f"This winner trains {winner.workload.own_task}; apply() is for causal language models.")
    earlier = _IN_USE.get(id(model))
    if earlier and earlier.winner.setup == winner.setup:
        return earlier
    if add_adapter:
        inner.requires_grad_(False)
    apply_patch(inner, winner.setup, winner.check)
    if add_adapter:
        add_adapter(install.unwrapped(inner))
    applied = _IN_USE[id(model)] = PlainLoop(model, winner)
    applied.proofs = applied.shadow.preview()
    warn_of_differences(winner, install.unwrapped(inner))
    return applied


def is_in_use() -> bool:
    return bool(_IN_USE)


def _own_loss(model: nn.Module, examples: list[Example], step_labels: int) -> Tensor:
    """The examples' share of the step's loss, from the model's own `forward(labels=...)` on one at a time."""
    device = install.device_of(model)
    shares = []
    for example in examples:
        inputs = send_to_device(collated_like({"input_ids", "labels"}, [example]), device)
        if not example.labels:  # a filler, whose mean loss would be NaN
            inputs["labels"] = inputs["input_ids"]
        shares.append(model(**inputs, use_cache=False).loss * example.labels / step_labels)
    return torch.stack(shares).sum()


def _refitted(batch: MicroBatch, applied: Any, winner: Winner) -> list[list[Example]]:
    """The micro-batch itself, unless it was formed for a layout that has since been left out."""
    return [list(batch)] if applied.setup.packed == winner.setup.packed else applied.split(list(batch))


def _example(row: Mapping[str, Any]) -> Example:
    given = row["input_ids"], row.get("labels", row["input_ids"])
    ids, labels = (torch.as_tensor(values, dtype=torch.int64).cpu().numpy() for values in given)
    try:
        return Example.from_labels(ids, labels)
    except ValueError as error:
        raise BadInput(f"In an example, {error}.") from None
