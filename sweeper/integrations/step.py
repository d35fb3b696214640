"""Our step in place of a trainer's: its examples, split the winner's way, on a token-mean cross entropy."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sweeper.integrations import balancing
from sweeper.integrations.batches import NotUnderstood, examples_in
from sweeper.integrations.model import unwrapped
from sweeper.integrations.sharding import shards
from sweeper.kernels import cross_entropy
from sweeper.models.traversal import parameters_of
from sweeper.records import Example
from sweeper.workloads.applied import AppliedSetup, backward_on_this_thread

# All that Trainer.training_step calls of its own class, and what feeds it.
STEP_METHODS = (
    *("training_step", "compute_loss", "_compute_loss", "compute_loss_func", "_prepare_inputs", "_prepare_input"),
    *("compute_loss_context_manager", "autocast_smart_context_manager", "get_batch_samples", "_get_num_items_in_batch"),
)
LIBRARIES = ("torch", "transformers", "transformers_modules", "trl", "peft", "accelerate", "liger_kernel", "sweeper")
LOSS_SETTING = re.compile(r"(?!_)\w*(loss_|_loss|smooth|neftune|router)")  # in a public attribute's name
METRICS = ("entropy", "mean_token_accuracy", "num_tokens", "aux_loss")  # of SFTTrainer's, those that our step can give


def users_code(trainer: Any, hooks_too: bool = True) -> Iterator[str]:
    """The parts of the step that come from no library. They may act differently later, which no comparison shows."""
    model = unwrapped(trainer.model)
    places = [(trainer, name) for name in STEP_METHODS]
    if not trainer.winner.setup.kernels.patch:
        places += [(trainer.model, "forward"), (model, "forward"), (model, "_loss_function")]
    for owner, name in places:
        for found in filter(None, (vars(each).get(name) for each in (owner, *type(owner).__mro__))):
            if not isinstance(found, property) and _is_users(found):
                yield name.replace("_loss_function", "loss_function")
    # These see each of the trainer's micro-batches, or its loss. Our step has neither.
    hooks = {"on_substep_end": [callback.on_substep_end for callback in trainer.callback_handler.callbacks]}
    if hooks_too and not trainer.winner.setup.kernels.patch:
        # Whoever registered it, a gradient's hook runs once for each micro-batch, and may step an optimizer.
        if any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in parameters_of(model)):
            yield "register_hook"
        hooks["register_forward_hook"] = [*trainer.model._forward_hooks.values(), *model._forward_hooks.values()]
        hooks["register_forward_pre_hook"] = [*trainer.model._forward_pre_hooks.values()]
    yield from (name for name, functions in hooks.items() if any(map(_is_users, functions)))


def _is_users(function: Any) -> bool:
    function = getattr(function, "func", function)  # accelerate's wrappers are partials
    return str(function.__module__).partition(".")[0] not in LIBRARIES


def loss_settings(trainer: Any) -> list[object]:
    """What the libraries' own step reads to form its loss. The start-up check holds only while none of it changes."""
    model = unwrapped(trainer.model)
    settings = (item for owner in (trainer, trainer.args, model, model.config) for item in vars(owner).items())
    named = [(key, value) for key, value in settings if LOSS_SETTING.match(key) and not isinstance(value, Tensor)]
    function = model.loss_function
    scope, names = getattr(function, "__globals__", {}), getattr(getattr(function, "__code__", None), "co_names", ())
    noise = list(model.get_input_embeddings()._forward_hooks)  # NEFTune's is one of transformers' own hooks
    return [named, function, list(filter(callable, map(scope.get, names))), torch.nn.functional.cross_entropy, noise]


def why_own_step(trainer: Any) -> str | None:
    """Why the trainer must keep its own step, whatever a comparison would show."""
    if name := next(users_code(trainer), None):
        return f"`{name}` is your own code"
    keeps_batches_whole = trainer.winner.setup.packed and not (shards(trainer) or trainer.applied._live.external_loss)
    reasons = {
        "the model is no causal language model": not trainer._loss_shifts_labels,
        "the trainer offloads its activations": getattr(trainer.args, "activation_offloading", False),
        "the optimizer steps during the backward pass": "lomo" in trainer.args.optim,
        "a router's balancing loss depends on the batch": balancing.is_on(trainer) and not keeps_batches_whole,
        "the model's RoPE depends on a batch's length": trainer.applied._live.rope_switch,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def read(batches: Sequence[Any], model: Any) -> list[list[Example]]:
    """The examples of each of a trainer's batches."""
    config = unwrapped(model).config.get_text_config()
    rope = bool(getattr(config, "rope_parameters", None))
    if not labelled(examples := [examples_in(batch, rope) for batch in batches]):
        raise NotUnderstood("a step has no labelled token")
    return examples


def labelled(batches: list[list[Example]]) -> list[Example]:
    return [example for batch in batches for example in batch if example.labels]


def run(trainer: Any, applied: AppliedSetup, batches: list[list[Example]], divisor: Any, metrics: Any = None) -> Tensor:
    """Forward and backward over the examples of one rank's batches. Returns its loss, scaled as the trainer's is.

    `divisor` is the trainer's own count of the step's labels.
    """
    ranks = trainer.accelerator.num_processes if trainer.args.average_tokens_across_devices else 1
    total = torch.zeros((), device=applied.device)
    routers = balancing.Balancing(trainer, batches, ranks) if balancing.is_on(trainer) else None
    if routers and not applied.setup.packed:
        raise NotUnderstood("a router's balancing loss depends on the batch")
    for batch in routers.split(applied.budget) if routers else applied.split(labelled(batches)):
        applied.on_logits = metrics and partial(metrics.observe, applied.token_metrics or cross_entropy.token_metrics)
        with routers.watching() if routers else nullcontext():
            share = applied.loss(batch, float(divisor) / ranks).share  # type: ignore[arg-type]
        share = share + routers.share(batch) if routers else share
        applied.on_logits = None  # a recomputed chunk is not seen twice
        with backward_on_this_thread():
            trainer.accelerator.backward(share)
        total += share.detach()
    if routers and metrics:
        metrics.balancing += routers.losses
    return total


def average_gradients(model: torch.nn.Module) -> None:
    """What DDP would do, had our loss gone through its forward pass. A gradient that no rank has stays None."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    used = torch.tensor([weight.grad is not None for weight in weights], device=weights[0].device).int()
    dist.all_reduce(used)
    works = []
    for weight in (weight for weight, ranks in zip(weights, used.tolist(), strict=True) if ranks):
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.div_(dist.get_world_size())
        works.append(dist.all_reduce(weight.grad, async_op=True))
    for work in works:
        work.wait()


class TokenMetrics:
    """SFTTrainer's metrics of our steps. They stay on the device until they are logged."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.tokens = trainer, 0
        self.sums: list[Tensor] = []  # per chunk of logits: entropy, correct predictions, and labels
        self.balancing: list[Tensor] = []  # the routers' balancing loss of each batch

    @torch.no_grad()
    def observe(self, token_metrics: Callable[..., tuple[Tensor, Tensor]], logits: Tensor, targets: Tensor) -> None:
        entropy, correct = token_metrics(logits, targets)
        self.sums.append(torch.stack([entropy, correct, torch.ones_like(entropy)]).sum(1))

    def flush(self) -> None:
        """Add what has been seen to the trainer's own metrics. All ranks call it together."""
        if not self.sums:
            return
        trainer, sums = self.trainer, torch.stack(self.sums).double().sum(0)
        totals = trainer.accelerator.reduce(torch.cat([sums, sums.new_tensor([self.tokens])]), "sum")
        entropy, correct, labels, tokens = totals.tolist()
        trainer._total_train_tokens += int(tokens)
        trainer._metrics["train"]["entropy"].append(entropy / labels)
        trainer._metrics["train"]["mean_token_accuracy"].append(correct / labels)
        trainer._metrics["train"]["num_tokens"] = [trainer._total_train_tokens]
        if self.balancing:
            mean = trainer.accelerator.reduce(torch.cat(self.balancing).mean(), "mean")
            trainer._metrics["train"]["aux_loss"].append(mean.item())
        self.sums, self.balancing, self.tokens = [], [], 0
