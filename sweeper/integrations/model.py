"""A winner's options on a model that a user has loaded, which may be a classifier, a policy or no language model."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from sweeper.config import Check, DeviceKind, Machine, ModelFacts, Workload
from sweeper.errors import Unsupported
from sweeper.integrations.sandbox import Outcome, in_fp32, restoring
from sweeper.integrations.sharding import PrecisionOfShards, is_sharded
from sweeper.kernels.varlen import CUDNN_SHORTEST
from sweeper.models.edits import own_objects
from sweeper.models.structure import (
    backbone,
    checkpoints_itself,
    decoder_layers,
    expert_blocks,
    switch_own_checkpointing,
)
from sweeper.models.trace import PROBE_TOKENS
from sweeper.options.base import Change, Context, Depth, Option, Target
from sweeper.options.checkpointing import CheckpointMode
from sweeper.options.kernels import Kernels
from sweeper.options.setup import ORDER, Setup
from sweeper.records import IGNORED, Example
from sweeper.workloads.applied import AppliedSetup
from sweeper.workloads.causal_lm import CausalLM, collate
from sweeper.workloads.model import facts_of
from sweeper.workloads.task import Task

# In fp32 they would do nothing, or compile or capture all over again. Graphs compare their own replays.
NOT_COMPARED = ("precision", "compile", "graphs", "deterministic")


class LoadedModel(CausalLM):
    """The task of a model that a user has loaded. Only our own loss needs it to be a causal LM."""

    def layers(self, model: Any) -> list[torch.nn.Module]:
        with suppress(Unsupported, AttributeError):
            return decoder_layers(model)
        return Task.layers(self, model)

    def probe(self, recipe: Target) -> None:
        if getattr(recipe.model, "main_input_name", None) != "input_ids":
            raise Unsupported("the model does not read token ids, so no forward pass can show that it acts")
        forward_examples(recipe, [PROBE_TOKENS])


def forward_examples(target: Target, lengths: list[int]) -> None:
    """Run the backbone on made-up examples of these lengths."""
    examples = [Example.all_labelled(np.arange(length) % PROBE_TOKENS) for length in lengths]
    backbone(target.model)(**collate(examples, target).inputs, use_cache=False)


def unwrapped(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def nothing_applied(model: Any, setup: Setup, add_adapter: Callable[[Any], Any] | None = None) -> AppliedSetup:
    inner = unwrapped(model)
    device = next((weight.device for weight in inner.parameters() if not weight.is_meta), torch.device("cpu"))
    task = LoadedModel(add_adapter=add_adapter)
    return AppliedSetup(task, inner, setup, device, {}, causal_lm=isinstance(inner, PreTrainedModel), placed=True)


def options_of(setup: Setup) -> dict[str, Option]:
    """The options that can act in a user's own process, in the order of application."""
    options = {group: option for group, option in setup.options.items() if option.active and option.depth != Depth.job}
    if setup.kernels.patch:
        options["kernels"] = CheckedKernels(**vars(setup.kernels))
    return dict(sorted(options.items(), key=lambda item: ORDER.index(item[0]) if item[0] in ORDER else len(ORDER)))


def permanent(applied: AppliedSetup) -> list[str]:
    """The groups that stay once applied: an optimizer may hold the cast weights, and adapters sit on top of a patch."""
    patched = "kernels" in applied.changes and applied.setup.kernels.patch
    return [group for group in ORDER[: ORDER.index("kernels") + 1 if patched else 1] if group in applied.changes]


def install(applied: AppliedSetup, winner: Setup, groups: Collection[str], with_head: bool) -> None:
    """Put these groups of the winner on the model, in place of all that is not permanent."""
    applied.undo(keep := permanent(applied))
    applied.setup = setup = _only(winner, {*groups, *keep})
    options = {group: option for group, option in options_of(setup).items() if group in groups}
    if "precision" in options and is_sharded(applied.model):
        options["precision"] = PrecisionOfShards(**vars(setup.precision))
    facts = facts_of(applied.model) if applied.causal_lm else ModelFacts("")
    kind = DeviceKind.cuda if applied.device.type == "cuda" else DeviceKind.cpu
    context = Context(setup, Workload(), facts, Machine(kind), in_cell=True, is_twin=applied.is_twin)
    for option in options.values():
        option.require_support(context)
    applied.task.with_head = with_head  # type: ignore[attr-defined]
    with restoring([]):
        applied.install(options)


@contextmanager
def suspended(live: list[AppliedSetup], models: list[Any], copy_weights: bool = False) -> Iterator[None]:
    """The models as they were before the winner, in fp32, but for a patch. All is put back afterwards."""
    with restoring([*live, *(each for model in models for each in own_objects(model))]):
        for applied in live:
            keep = permanent(applied)[1:]
            for group in reversed([group for group in applied.changes if group not in keep]):
                applied.changes[group].suspend()
            _checkpoint_on_gpu(applied.model, applied.device)
        with in_fp32(models, copy_weights):
            yield


@contextmanager
def twin_of(live: AppliedSetup, winner: Setup, groups: Collection[str], with_head: bool) -> Iterator[AppliedSetup]:
    """Inside `suspended`: the fp32 form of these groups, in which they act on short batches too."""
    twin = nothing_applied(live.model, setup := _only(winner, groups).twin())
    skipped = {*NOT_COMPARED, "kernels" if "kernels" in permanent(live) else None}
    if setup.checkpointing.mode is CheckpointMode.none:  # which would switch that of `suspended` off
        skipped.add("checkpointing")
    options = {g: option.on_short_batches() for g, option in options_of(setup).items() if g in set(groups) - skipped}
    twin.setup = replace(setup, compile=Setup().compile)
    twin.device = live.device  # offloaded shards are elsewhere
    twin.external_loss, twin.task.with_head = live.external_loss, with_head  # type: ignore[attr-defined]
    if live.external_loss:
        twin.head = live.head
    with restoring(own_objects(live.model)):
        twin.install(options)
        yield twin


def tolerance_for(model: Any) -> float:
    """How far two fp32 steps may differ. Even fp32's rounding can flip a router's close choice of experts."""
    return Check.logic_tolerance * (10 if expert_blocks(model) else 1)


def kernel_fault(applied: AppliedSetup, longest: int) -> str | None:
    """Compare the kernels that have no fp32 form with their reference implementations, as a cell does."""
    if applied.device.type != "cuda" or not (applied.attends_by_bounds or applied.setup.kernels.fla):
        return None
    lengths = [min(longest, length) for length in (CUDNN_SHORTEST + 53, 149)]
    with restoring([]), applied.autocast():
        with torch.no_grad(), applied.checks.record():
            forward_examples(applied, lengths)
        if applied.replays:  # the first capture raises if the model cannot be replayed
            forward_examples(applied, lengths[1:])
    applied.checks.compare()
    errors, applied.checks.errors = applied.checks.errors, {}
    wrong = (f"{name} is off by {error:.2g}" for name, error in errors.items() if error > Check.stand_in_tolerance)
    return next(wrong, None)


class CheckedKernels(Kernels):
    """A patch is the user's code, which may have changed since the sweep. So it is compared with the bare model."""

    def install(self, target: Target, change: Change) -> None:
        before = _bare_step(target)
        super().install(target, change)
        if difference := _bare_step(target).difference(before):
            raise Unsupported(f"with {self.patch}, {difference}")


def _bare_step(target: Target) -> Outcome:
    """The loss of a padded batch, and the gradient of its embeddings, which a patch cannot rename."""
    model, lengths = target.model, torch.tensor([[67], [29]], device=target.device)
    ids = torch.arange(2 * 67, device=target.device).view(2, -1) * 7 % model.get_input_embeddings().weight.shape[0]
    real = torch.arange(67, device=target.device) < lengths
    width = model.get_input_embeddings().weight.shape[1]
    shift = torch.nn.ParameterList([torch.zeros(*ids.shape, width, device=target.device)])

    def step() -> torch.Tensor:
        model.get_input_embeddings().register_forward_hook(lambda _, args, output: output + shift[0])
        inputs = {"input_ids": ids, "attention_mask": real.long(), "labels": ids.where(real, IGNORED)}
        loss = model(**inputs, num_items_in_batch=200, use_cache=False).loss
        loss.backward(inputs=[shift[0]])
        return loss.detach()

    with restoring(own_objects(model)), in_fp32([model]):
        _checkpoint_on_gpu(model, target.device)
        return Outcome.of(step, [shift, model])


def _checkpoint_on_gpu(model: Any, device: torch.device) -> None:
    """Switch transformers' own checkpointing on, or autograd would keep every upcast weight: 15 GB for 4B."""
    supported = device.type == "cuda" and getattr(model, "supports_gradient_checkpointing", False)
    if supported and not checkpoints_itself(model):
        switch_own_checkpointing(model.train(), on=True)


def _only(setup: Setup, groups: Collection[str]) -> Setup:
    """The setup with its other groups at their defaults, so that no option counts on one that is left out."""
    defaults: Mapping[str, Option] = Setup().options
    for group in setup.options.keys() - {*groups, "precision", "budget"}:
        setup = setup.with_option(group, defaults.get(group))
    return setup
