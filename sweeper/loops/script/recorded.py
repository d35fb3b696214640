"""The rollouts of a trainer that generates, as a workload: the survey records them, and every cell trains on those."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from sweeper.errors import Unsupported
from sweeper.kernels import noise
from sweeper.loops.trainer import rollouts
from sweeper.loops.trainer.rollouts import Rollout
from sweeper.loops.trainer.steps import shards

Arrays = dict[str, NDArray[Any]]


class Recorded(list[Rollout]):
    """It stands for the trainer's data loader."""

    device: torch.device


def record(trainer: Any, loader: Any) -> Arrays:
    """Generate and score as the script does, for one step and one batch of prompts at least."""
    why = rollouts.obstacle(trainer) or ("it generates with a sharded model" if shards(trainer) else None)
    if why:
        raise Unsupported(f"{why}, so its rollouts cannot be recorded. Try `sweeper run`")
    args = trainer.args
    prompts = list(islice(loader, max(2, args.gradient_accumulation_steps, args.steps_per_generation)))
    arrays = {}
    for index, rollout in enumerate(rollouts.roll_out(trainer, prompts)):
        rollout["advantages"] = _nonzero(rollout["advantages"], f"advantages {index}")
        for name, value in rollout.items():
            if not isinstance(value, Tensor):
                raise Unsupported(f"its rollouts hold `{name}`, which is no tensor to record. Try `sweeper run`")
            arrays[f"{index}/{name}"] = (value.float() if value.is_floating_point() else value).cpu().numpy().copy()
    return arrays


def as_loader(arrays: Arrays, device: torch.device) -> Recorded:
    by_index: dict[int, Rollout] = {}
    for key, values in sorted(arrays.items()):
        index, _, name = key.partition("/")
        by_index.setdefault(int(index), {})[name] = torch.tensor(values)
    recorded = Recorded(by_index[index] for index in sorted(by_index))
    recorded.device = device
    return recorded


def rescored(trainer: Any, own: Callable[[Any], Any], inputs: Any) -> Any:
    """A cell's `_prepare_inputs`. It takes the passes for the old and the reference log-probabilities again.

    So they are checked and timed, and the ratios to the old ones are near one on the cell's own weights.
    """
    rollout = rollouts.prepare_inputs(own, inputs)

    @torch.no_grad()
    def log_probs(model: Any) -> Tensor:
        rows = inputs["input_ids"], inputs["attention_mask"], inputs["completion_ids"].shape[1]
        return trainer._get_per_token_logps_and_entropies(model, *rows)[0]

    if "old_per_token_logps" in rollout:
        rollout["old_per_token_logps"] = log_probs(trainer.model)
    if "old_logps" in rollout:
        rollout["old_logps"] = (log_probs(trainer.model) * rollout["completion_mask"]).sum(1)
    if "ref_per_token_logps" in rollout:
        with nullcontext() if trainer.ref_model else trainer.model.disable_adapter():
            rollout["ref_per_token_logps"] = log_probs(trainer.ref_model or trainer.model)
    return rollout


def at_full_length(rollout: Rollout, tokens: int | None) -> Rollout:
    """The rollout with every answer repeated until it has so many tokens, which any may reach later in the run."""
    shape = rollout["completion_ids"].shape
    tokens = tokens or shape[1]  # without a limit, the longest so far is all that is known
    longer = dict(rollout)
    for name, value in rollout.items():
        if value.shape[:2] == shape and not name.startswith("prompt_"):
            longer[name] = torch.cat([value] * math.ceil(tokens / shape[1]), dim=1)[:, :tokens]
    longer["completion_mask"] = torch.ones_like(longer["completion_mask"])
    return rollouts.with_whole_rows(longer)


def _nonzero(advantages: Tensor, key: str) -> Tensor:
    """An untrained model often earns the same reward for all its answers, and a gradient of zero checks nothing."""
    made_up = noise.normal(key, advantages.shape, 1.0, advantages.device).to(advantages.dtype)
    return advantages.where(advantages != 0, made_up)
