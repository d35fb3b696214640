"""The metrics that TRL's trainers record in their step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

# Of SFTTrainer's metrics, those that a rebatched step can give.
REBATCHED_METRICS = ("entropy", "mean_token_accuracy", "num_tokens", "aux_loss")
# What else their steps keep in the trainer's attributes.
COUNTERS = ("_total_train_tokens", "_step", "_current_train_step_time", "_entropy_window_stats", "entropy_coef")


class TokenMetrics:
    """SFTTrainer's metrics of rebatched steps. They stay on the device until they are logged."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.tokens = 0
        self.sums: list[Tensor] = []  # per chunk of logits: entropy, correct predictions, and labels
        self.balancing: list[Tensor] = []  # the routers' balancing loss of each batch

    @torch.no_grad()
    def observe(self, token_metrics: Callable[..., tuple[Tensor, Tensor]], logits: Tensor, targets: Tensor) -> None:
        entropy, correct = token_metrics(logits, targets)
        self.sums.append(torch.stack([entropy, correct, torch.ones_like(entropy)]).sum(1))

    def add(self, step: "TokenMetrics", batches: list[Any]) -> None:
        """Take in the metrics of a step that has succeeded, and count the tokens of its batches."""
        self.sums += step.sums
        self.balancing += step.balancing
        for batch in batches:
            self.tokens += (
                int(batch["attention_mask"].sum()) if "attention_mask" in batch else batch["input_ids"].numel()
            )

    def flush(self) -> None:
        """Add what has been seen to the trainer's own metrics. All ranks call it together."""
        if not self.sums:
            return
        trainer = self.trainer
        sums = torch.stack(self.sums).double().sum(0)
        totals = trainer.accelerator.reduce(torch.cat([sums, sums.new_tensor([self.tokens])]), "sum")
        entropy, correct, labels, tokens = totals.tolist()
        trainer._total_train_tokens += int(tokens)
        trainer._metrics["train"]["entropy"].append(entropy / labels)
        trainer._metrics["train"]["mean_token_accuracy"].append(correct / labels)
        trainer._metrics["train"]["num_tokens"] = [trainer._total_train_tokens]
        if self.balancing:
            mean = trainer.accelerator.reduce(torch.cat(self.balancing).mean(), "mean")
            trainer._metrics["train"]["aux_loss"].append(mean.item())
        self.tokens = 0
        self.sums = []
        self.balancing = []


def saved_metrics(trainer: Any) -> Callable[[], None]:
    """Returns the function that puts a TRL trainer's metrics back as they are now."""
    tables = getattr(trainer, "_metrics", None)
    if not isinstance(tables, dict) or not isinstance(tables.get("train"), dict):
        return lambda: None
    values = {name: list(each) for name, each in tables["train"].items()}
    counters = {name: value for name, value in vars(trainer).items() if name in COUNTERS}

    def restore() -> None:
        tables["train"].clear()
        tables["train"].update({name: list(each) for name, each in values.items()})
        vars(trainer).update(counters)

    return restore


@contextmanager
def metrics_restored(trainer: Any) -> Iterator[None]:
    restore = saved_metrics(trainer)
    try:
        yield
    finally:
        restore()
