"""Trainers that generate their own batches, as TRL's GRPO and RLOO do.

Such a trainer generates and scores inside `_prepare_inputs`. That is called once for each of a step's batches, before
the first is trained on. The results, its rollouts, are then batches like any trainer's: they can be sized, merged and
run again without calling a reward function.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch

from sweeper.libraries import package_of
from sweeper.loops.trainer import stock
from sweeper.loops.trainer.optimizers import put_optimizer_in_train_mode

Rollout = dict[str, Any]
JOINED = {"input_ids": ("prompt_ids", "completion_ids"), "attention_mask": ("prompt_mask", "completion_mask")}


@dataclass
class Halves:
    """The seconds that each step of a run has spent on making its rollouts, and on training."""

    rollouts_s: list[float] = field(default_factory=list)
    training_s: list[float] = field(default_factory=list)

    def notes(self) -> list[str]:
        """The first step, with its checks, counts only if it is the only one."""
        if not self.training_s:
            return []
        making, training = (fmean(seconds[1:] or seconds) for seconds in (self.rollouts_s, self.training_s))
        return [f"A step spent {making:.3g} s on generating and scoring, and {training:.3g} s on training."]


def generates(trainer: Any) -> bool:
    return hasattr(trainer, "_generate_and_score_completions")


def calls_generate(trainer: Any) -> bool:
    """Whether it generates with the model's own method, and not with vLLM or continuous batching."""
    engines = "use_vllm", "use_transformers_continuous_batching", "use_transformers_paged"
    return generates(trainer) and not any(vars(trainer).get(name) for name in engines)


def obstacle(trainer: Any) -> str | None:
    """Why its rollouts cannot be made ahead of its step, if it has any."""
    if generates(trainer):
        for name in ("training_step", "_prepare_inputs"):
            if any(package_of(method) not in ("trl", "transformers") for method in stock.definitions(trainer, name)):
                return f"{type(trainer).__name__} generates, and has a `{name}` of its own"
    return None


def is_rollout(inputs: Any) -> bool:
    return isinstance(inputs, Mapping) and "completion_ids" in inputs


def roll_out(trainer: Any, batches: list[Any]) -> list[Rollout]:
    """The rollouts for these batches of prompts. The trainer is then as if its step were about to train on them."""
    began = time.perf_counter()
    trainer.model_wrapped.train()
    put_optimizer_in_train_mode(trainer)
    # Later versions count their batches in `training_step`, and earlier ones in `_prepare_inputs`.
    counts_later = any(package_of(method) == "trl" for method in stock.definitions(trainer, "training_step"))
    rollouts = []
    for batch in batches:
        rollouts.append(with_whole_rows(trainer._prepare_inputs(batch)))
        trainer._step += counts_later
    if counts_later:
        trainer._step -= len(batches)
        trainer._current_train_step_time += time.perf_counter() - began
    return rollouts


def with_whole_rows(rollout: Mapping[str, Any]) -> Rollout:
    """The rollout with the tokens that its loss will give the model, under their usual names."""
    return {**rollout, **{name: torch.cat([rollout[key] for key in keys], dim=1) for name, keys in JOINED.items()}}


def prepare_inputs(own: Callable[[Any], Any], inputs: Any) -> Any:
    """Takes the place of the trainer's `_prepare_inputs`."""
    if not is_rollout(inputs):
        return own(inputs)
    return {key: value for key, value in inputs.items() if key not in JOINED}
