"""A winner, for a plain training loop."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from sweeper.errors import BadInput
from sweeper.options.base import Depth
from sweeper.records import FORMAT, Example, Winner, files
from sweeper.workloads.applied import AppliedSetup
from sweeper.workloads.causal_lm import CausalLM

WinnerOrPath = Winner | str | PathLike[str]


def load_winner(path: WinnerOrPath) -> Winner:
    """Read a winner.yaml, given its path or the folder that holds it."""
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

    def __init__(self, applied: AppliedSetup) -> None:
        self._applied = applied
        self.proofs = applied.proofs
        self.scaler = applied.scaler  # does nothing but for fp16
        self.fused_optimizer = applied.fused_optimizer

    def split(self, examples: Iterable[Mapping[str, Any]]) -> list[MicroBatch]:
        """One optimizer step's micro-batches. An example has unpadded `input_ids`, and `labels` if not all count."""
        step = [example for example in map(_example, examples) if example.labels]
        batches = list(map(MicroBatch, self._applied.split(step))) if step else []
        labels = sum(example.labels for example in step)
        for batch in batches:
            batch.step_labels = labels
        return batches

    def loss(self, batch: MicroBatch) -> torch.Tensor:
        """The micro-batch's share of the step's mean loss: call backward on each share, then step once."""
        return self._applied.loss(batch, batch.step_labels).share

    def autocast(self) -> AbstractContextManager[Any]:
        """The winner's autocast, for the model's other uses, such as evaluation."""
        return self._applied.autocast()

    def undo(self) -> None:
        """Take the winner off the model. Weights return to their dtypes, but stay rounded."""
        self._applied.undo()
        vars(self._applied.model).pop("_sweeper", None)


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
        if earlier._applied.setup != winner.setup:
            raise BadInput("Another winner has been applied to this model. Undo it, or load the model afresh.")
        return earlier
    if winner.setup.kernels.patch and getattr(inner, "peft_config", None):
        raise BadInput(
            f"{winner.setup.kernels.patch} was checked on a model without adapters. "
            "Call sweeper.apply(model, winner, add_adapter=...) on the bare model first."
        )
    if add_adapter:
        inner.requires_grad_(False)
    options = {group: option for group, option in winner.setup.options.items() if option.depth is not Depth.job}
    task = CausalLM(add_adapter=add_adapter)
    inner._sweeper = Applied(AppliedSetup(task, inner, winner.setup, inner.device, options))
    return inner._sweeper


def _example(row: Mapping[str, Any]) -> Example:
    given = row["input_ids"], row.get("labels", row["input_ids"])
    ids, labels = (torch.as_tensor(values, dtype=torch.int64).cpu().numpy() for values in given)
    try:
        return Example.from_labels(ids, labels)
    except ValueError as error:
        raise BadInput(f"In an example, {error}.") from None
