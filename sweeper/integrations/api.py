"""A winner, for a plain training loop."""

from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from sweeper.errors import BadInput
from sweeper.records import files
from sweeper.records.examples import Example
from sweeper.records.manifest import FORMAT
from sweeper.records.report import Winner
from sweeper.setups import determinism, precision
from sweeper.setups.language import CausalLM
from sweeper.setups.layers import checkpoints_itself
from sweeper.setups.recipe import Recipe

WinnerOrPath = Winner | str | PathLike[str]


def load_winner(path: WinnerOrPath) -> Winner:
    """From a winner.yaml, or the folder that holds it."""
    if isinstance(path, Winner):
        return path
    file = Path(path, "winner.yaml") if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise BadInput(f"There is no {file}. A sweep of several workloads keeps each winner in workloads/<id>/.")
    winner = files.read(file, Winner)
    if winner.format > FORMAT:
        raise BadInput(f"{file} has format {winner.format}; this release reads {FORMAT}. Upgrade sweeper.")
    return winner


class MicroBatch(list[Example]):
    step_labels: int  # the labelled tokens of its whole step


class Applied:
    """A model under a winner's setup."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.proofs = recipe.proofs
        self.scaler = precision.loss_scaler(recipe.setup.precision, recipe.device)  # does nothing but for fp16
        self.fused_optimizer = recipe.setup.fusion.optimizer

    def split(self, examples: Iterable[Mapping[str, Any]]) -> list[MicroBatch]:
        """One optimizer step's micro-batches. An example has unpadded `input_ids`, and `labels` if not all count."""
        step = [example for example in map(_example, examples) if example.labels]
        batches = list(map(MicroBatch, self._recipe.split(step))) if step else []
        labels = sum(example.labels for example in step)
        for batch in batches:
            batch.step_labels = labels
        return batches

    def loss(self, batch: MicroBatch) -> torch.Tensor:
        """Its share of the step's mean loss: call backward on each share, and then step the optimizer once."""
        return self._recipe.loss(batch, batch.step_labels).share

    def autocast(self) -> torch.autocast:
        """For the model's other uses, such as evaluation."""
        return self._recipe.autocast()


def apply(model: Any, winner: WinnerOrPath, add_adapter: Callable[[Any], Any] | None = None) -> Applied:
    """Change a transformers causal LM in place, on the device where it is. Make the optimizer afterwards.

    The model may have its adapters already, unless the winner has a patch: then `add_adapter(model)` adds them.
    """
    winner = load_winner(winner)
    if winner.workload.own_task:
        raise BadInput(f"This winner trains {winner.workload.own_task}; apply() is for causal language models.")
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise BadInput("Prompt tuning acts outside the model, where a winner's loss would go around it.")
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    if earlier := vars(inner).get("_sweeper"):
        if earlier._recipe.setup != winner.setup:
            raise BadInput("Another winner has been applied to this model. Load it afresh.")
        return earlier
    if winner.setup.kernels.patch and getattr(inner, "peft_config", None):
        raise BadInput(
            f"{winner.setup.kernels.patch} was checked on a model without adapters. "
            "Call sweeper.apply(model, winner, add_adapter=...) on the bare model first."
        )
    if checkpoints_itself(inner):  # the winner says which layers
        inner.gradient_checkpointing_disable()
    if winner.setup.deterministic:
        determinism.before_torch()
        determinism.apply(True)
    if add_adapter:
        inner.requires_grad_(False)
    inner._sweeper = Applied(Recipe(CausalLM(add_adapter=add_adapter), inner, winner.setup, inner.device))
    return inner._sweeper


def _example(row: Mapping[str, Any]) -> Example:
    given = row["input_ids"], row.get("labels", row["input_ids"])
    ids, labels = (torch.as_tensor(values, dtype=torch.int64).cpu().numpy() for values in given)
    try:
        return Example.from_labels(ids, labels)
    except ValueError as error:
        raise BadInput(f"In an example, {error}.") from None
