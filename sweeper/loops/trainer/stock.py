"""Whether a trainer's step is the stock one of transformers or of TRL's SFT, which a rebatched step can replace."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from sweeper.libraries import is_users, module_of
from sweeper.loops.trainer import balancing
from sweeper.loops.trainer.delegation import only_delegates
from sweeper.loops.trainer.wrapping import unwrapped_method
from sweeper.models.structure import rope_switch
from sweeper.models.traversal import hooks_gradients, hooks_in
from sweeper.options.setup import Setup
from sweeper.shadow.copying import uncompiled, without_autocast
from sweeper.shadow.install import reads_tokens, unwrapped
from sweeper.shadow.patching import patch_on

# All that Trainer.training_step calls of its own class, and what feeds it.
STEP_METHODS = (
    *("training_step", "compute_loss", "_compute_loss", "compute_loss_func", "_prepare_inputs", "_prepare_input"),
    *("compute_loss_context_manager", "autocast_smart_context_manager", "get_batch_samples", "_get_num_items_in_batch"),
)
STOCK_MODULES = ("transformers.trainer", "trl.trainer.sft_trainer")
PUBLISHED = frozenset({"transformers_modules", "llamafactory", "axolotl", "swift", "sentence_transformers"})
LOSS_SETTING = re.compile(r"(?!_)\w*(loss_|_loss|smooth|neftune|router)")  # in a public attribute's name


def users_code(trainer: Any) -> Iterator[str]:
    """The parts of the step that the user has written. They may act differently later, which no comparison shows."""
    root = uncompiled(trainer.model)
    model = unwrapped(root)
    patched = patch_on(model)
    for name, method in _step_methods(trainer):
        if _is_users(method):
            yield name
    if not patched.name:
        for owner, name in ((root, "forward"), (model, "forward"), (model, "_loss_function")):
            if any(_is_users(without_autocast(each)) for each in definitions(owner, name)):
                yield name.lstrip("_")
    # These see each of the trainer's micro-batches, or its loss. A rebatched step has neither.
    if any(_is_users(callback.on_substep_end) for callback in trainer.callback_handler.callbacks):
        yield "on_substep_end"
    for name, table in (
        ("register_forward_hook", "_forward_hooks"),
        ("register_forward_pre_hook", "_forward_pre_hooks"),
    ):
        hooks = (item for owner in {trainer.model, root, model} for item in vars(owner)[table].items())
        if any(_is_users(hook) and key not in patched.hooks for key, hook in hooks):
            yield name


def why_trainer_step(trainer: Any, setup: Setup, weights: list[Tensor], sharded: bool) -> str | None:
    """Why the trainer must keep its own step, whatever a comparison would show. `weights` are those that train."""
    name = next(users_code(trainer), None)
    if name:
        return f"`{name}` is your own code"
    if hooks_gradients(weights) or "lomo" in trainer.args.optim:
        return "a hook sees the gradients of each of the trainer's batches"
    if not _predicts_next_tokens(unwrapped(trainer.model)):
        return "the model is no causal language model"
    for name, method in _step_methods(trainer):
        if module_of(method) not in STOCK_MODULES and not only_delegates(method, name, trainer):
            return f"{type(trainer).__name__} has a `{name}` of its own"
    if getattr(trainer.args, "activation_offloading", False):
        return "the trainer offloads its activations"
    if balancing.is_on(trainer) and (not setup.packed or sharded or patch_on(trainer.model).has_loss):
        return balancing.DEPENDS_ON_BATCH
    if rope_switch(unwrapped(trainer.model)):
        return "the model's RoPE depends on a batch's length"
    return None


def can_merge_batches(trainer: Any, weights: list[Tensor], sharded: bool) -> bool:
    """Whether nothing could see that a micro-batch's gradient comes late, or that its forward pass came early."""
    if any(users_code(trainer)) or hooks_gradients(weights) or "lomo" in trainer.args.optim or sharded:
        return False
    model = unwrapped(trainer.model)
    if any(map(is_users, hooks_in(model))):
        return False
    offloads = getattr(trainer.args, "activation_offloading", False)
    return isinstance(model, PreTrainedModel) and reads_tokens(model) and not (offloads or rope_switch(model))


def loss_settings(trainer: Any) -> list[object]:
    """What the stock step reads to form its loss. The start-up check holds only while none of it changes."""
    model = unwrapped(trainer.model)
    settings = (item for owner in (trainer, trainer.args, model, model.config) for item in vars(owner).items())
    named = [(key, value) for key, value in settings if LOSS_SETTING.match(key) and not isinstance(value, Tensor)]
    function = model.loss_function
    scope = getattr(function, "__globals__", {})
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    helpers = [scope[name] for name in names if callable(scope.get(name))]
    noise = list(model.get_input_embeddings()._forward_hooks)  # NEFTune's is one of transformers' own hooks
    return [named, function, helpers, torch.nn.functional.cross_entropy, noise]


def _predicts_next_tokens(model: Any) -> bool:
    """A model that generates and names no loss, as GPT-2, takes that of a causal language model."""
    default = "ForCausalLM" if isinstance(model, GenerationMixin) else None
    loss = LOSS_MAPPING.get(getattr(model, "loss_type", None) or default)
    return loss is ForCausalLMLoss and not model.config.is_encoder_decoder


def _step_methods(trainer: Any) -> Iterator[tuple[str, Any]]:
    for name in STEP_METHODS:
        for method in definitions(trainer, name):
            yield name, method


def definitions(owner: Any, name: str) -> Iterator[Any]:
    """Each definition of a method: the instance's own, and those of its classes."""
    for each in (owner, *type(owner).__mro__):
        found = unwrapped_method(vars(each).get(name))
        if found and not isinstance(found, property | str):  # older TRL sets a string as `compute_loss_func`
            yield found


def _is_users(code: object) -> bool:
    """A model's remote code and a framework count as libraries: they are published, and not written for this run."""
    return is_users(code, also_known=PUBLISHED)
