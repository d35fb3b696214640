"""A winner, for a plain training loop."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch.optim import Optimizer

from sweeper.errors import BadInput, Unsupported
from sweeper.integrations import model as loaded
from sweeper.integrations.batches import collated_like, shortened
from sweeper.integrations.sandbox import Outcome
from sweeper.integrations.winner import WinnerOrPath, load_winner, warn_of_differences
from sweeper.options.setup import Setup
from sweeper.records import Example, Winner


class MicroBatch(list[Example]):
    step_labels: int  # the labelled tokens of its whole step


class Applied:
    """A model under a winner's setup."""

    def __init__(self, model: Any, setup: Setup, add_adapter: Callable[[Any], Any] | None = None) -> None:
        self.left_out: dict[str, str] = {}  # by option group: why it does not run in this trainer
        self.fused_optimizer = setup.fusion.optimizer
        self._model, self._winner, self._checked = model, setup, False
        self._has_optimizer = False
        self._live = loaded.nothing_applied(model, setup, add_adapter)

    @property
    def proofs(self) -> list[str]:
        return self._live.proofs

    @property
    def scaler(self) -> torch.amp.GradScaler:
        """It does nothing but for fp16."""
        return self._live.scaler

    def prepare(self, optimizer: Optimizer) -> Optimizer:
        """Keep this optimizer's state on the host, if the winner does. Call it before loading a checkpoint's state."""
        try:
            self._live.take_optimizer(optimizer)
        except Unsupported as error:
            raise BadInput(f"The winner cannot be applied to this optimizer: {error}.") from error
        self._has_optimizer = True
        return optimizer

    def split(self, examples: Iterable[Mapping[str, Any]]) -> list[MicroBatch]:
        """One optimizer step's micro-batches. An example has unpadded `input_ids`, and `labels` if not all count."""
        step = [example for example in map(_example, examples) if example.labels]
        batches = list(map(MicroBatch, self._live.split(step))) if step else []
        labels = sum(example.labels for example in step)
        for batch in batches:
            batch.step_labels = labels
        return batches

    def loss(self, batch: MicroBatch) -> torch.Tensor:
        """The micro-batch's share of the step's mean loss: call backward on each share, then step once."""
        if not self._checked and torch.is_grad_enabled():
            if not self._has_optimizer and any(change.take_optimizer for change in self._live.changes.values()):
                raise BadInput("This winner offloads the optimizer's state. Pass the optimizer to applied.prepare().")
            self._check(shortened(batch))
        return self._live.loss(batch, batch.step_labels).share

    def autocast(self) -> AbstractContextManager[Any]:
        """The winner's autocast, for the model's other uses, such as evaluation."""
        return self._live.autocast()

    def undo(self) -> None:
        """Take the winner off the model. Weights return to their dtypes, but stay rounded."""
        self._live.undo()
        vars(self._live.model).pop("_sweeper", None)

    def _check(self, examples: list[Example]) -> None:
        """Compare our loss and its gradient with those of the model's own `forward(labels=...)`, in fp32."""
        live, model, labels = self._live, self._model, sum(example.labels for example in examples)

        def backward(loss: torch.Tensor) -> torch.Tensor:
            if loss.requires_grad:
                loss.backward()
            return loss.detach()

        def own(example: Example) -> torch.Tensor:
            inputs = send_to_device(collated_like({"input_ids", "labels"}, [example]), live.device)
            return backward(model(**inputs, use_cache=False).loss * example.labels / labels)

        with loaded.suspended([live], [model]):
            true = Outcome.of(lambda: sum(map(own, examples)), [model])
            with loaded.twin_of(live, self._winner, live.changes, with_head=True) as twin:
                ours = Outcome.of(lambda: backward(twin.loss(examples, labels).share), [model])
        if difference := ours.difference(true, loaded.tolerance_for(live.model)):
            advice = "In a Trainer, sweeper.with_winner keeps the model's own loss."
            raise BadInput(f"The winner's loss is not that of this model's forward(labels=...): {difference}. {advice}")
        self._checked = True


def apply(model: Any, winner: WinnerOrPath, add_adapter: Callable[[Any], Any] | None = None) -> Applied:
    """Change a transformers causal LM in place, on the device where it is. Make the optimizer afterwards.

    The model may have its adapters already, unless the winner has a patch: then `add_adapter(model)` adds them.
    """
    winner = load_winner(winner)
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise BadInput("Prompt tuning acts outside the model, where a winner's loss would go around it.")
    if earlier := applied_before(model, winner):
        return earlier
    inner = loaded.unwrapped(model)
    if add_adapter:
        inner.requires_grad_(False)
    applied = Applied(model, winner.setup, add_adapter)
    loaded.install(applied._live, winner.setup, loaded.options_of(winner.setup), with_head=True)
    inner._sweeper = applied
    warn_of_differences(winner, inner)
    return applied


def applied_before(model: Any, winner: Winner) -> Applied | None:
    """The winner's earlier application to this model, if any. Refuses a pair that cannot go together."""
    if winner.workload.own_task:
        raise BadInput(f"This winner trains {winner.workload.own_task}; apply() is for causal language models.")
    inner = loaded.unwrapped(model)
    if earlier := vars(inner).get("_sweeper"):
        if earlier._winner != winner.setup:
            raise BadInput("Another winner has been applied to this model. Undo it, or load the model afresh.")
        return earlier
    if winner.setup.kernels.patch and getattr(inner, "peft_config", None):
        raise BadInput(
            f"{winner.setup.kernels.patch} was checked on a model without adapters. "
            "Call sweeper.apply(model, winner, add_adapter=...) on the bare model first."
        )
    return None


def _example(row: Mapping[str, Any]) -> Example:
    given = row["input_ids"], row.get("labels", row["input_ids"])
    ids, labels = (torch.as_tensor(values, dtype=torch.int64).cpu().numpy() for values in given)
    try:
        return Example.from_labels(ids, labels)
    except ValueError as error:
        raise BadInput(f"In an example, {error}.") from None
