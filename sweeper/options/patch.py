"""kernels.patch: running the user's own function on the model, and finding what it changed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch

from sweeper.errors import Unsupported
from sweeper.models.edits import Edits, Missing, own_objects, put, shared_objects
from sweeper.models.rebinding import Copyable, captures_state
from sweeper.models.upcasting import as_stored
from sweeper.options.base import Change, Target
from sweeper.user_code import resolve

TRAINING_CODE = ("torch.optim", "torch.nn", "torch.amp", "torch.utils.checkpoint")  # packages that a step runs


def install_patch(name: str, target: Target, change: Change) -> None:
    model = target.model
    weights = set(target.model.parameters())
    head, loss_before = (target.head, _loss_entry_points(model)) if target.causal_lm else (None, None)
    own = Edits(own_objects(model))
    shared = Edits(_process_objects(model))
    change.on_undo(shared.revert)
    with as_stored(model), own, shared:
        before = _unrecorded_state(model)
        returned = resolve(name)(model)
        after = _unrecorded_state(model)
    # Tensors that the patch adds or drops are among the recorded edits.
    unrecorded = sum(before[key] != after[key] for key in before.keys() & after.keys())
    if isinstance(returned, torch.nn.Module) and returned is not model:
        raise Unsupported(f"{name} returned another model; it must change the one that it is given, in place")
    count = len(own) + len(shared) + unrecorded
    if not count:
        raise Unsupported(f"{name} changed nothing in the model, its classes, their modules or torch's settings")
    change.proofs.append(f"kernels: {name} made {count} changes")
    if unrecorded or weights != set(model.parameters()):
        change.irreversible = f"{name} changed the model's weights or torch's settings"

    if head and _loss_entry_points(model) != loss_before:  # the chunked loss would bypass the patch, unchecked
        if target.setup.fuses_loss:
            raise Unsupported(f"{name} changes the model's loss, which the fused loss would go around")
        target.external_loss = partial(models_own_loss, model)
        change.proofs.append("loss: the patch changed the model's own, so that is used, unchunked")
    elif head:
        del target.head  # it is calibrated again on the patched model
    for edit in own:
        if captures_state(edit.after):
            put(edit.owner, edit.place, Copyable(edit.after))


@contextmanager
def process_restored(model: Any) -> Iterator[None]:
    """Revert what the block changes for the whole process, even if it does so only once training runs."""
    edits = Edits(_process_objects(model))
    try:
        with edits:
            yield
    finally:
        for owner, place, before, _ in edits:
            # A module's new globals stay: dynamo keeps its compiled functions there.
            if not (isinstance(owner, ModuleType) and len(place) == 1 and before is Missing.value):
                put(owner, place, before)


def _process_objects(model: Any) -> list[Any]:
    """What a patch can change for the whole process: the model's code, and torch's training code."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(TRAINING_CODE) and module]
    values = (value for module in modules for value in vars(module).values())
    classes = [value for value in values if type(value) is type and value.__module__.startswith(TRAINING_CODE)]
    return list(dict.fromkeys([*shared_objects(model), *modules, *classes, torch.Tensor]))


def _loss_entry_points(model: Any) -> tuple[object, ...]:
    """A patch that changes one of these has taken over the loss."""
    return getattr(model.forward, "__func__", model.forward), model.loss_function, len(model._forward_hooks)


def models_own_loss(model: Any, inputs: dict[str, Any], step_labels: int) -> torch.Tensor:
    """Call the model the way that transformers' Trainer does."""
    return model(**inputs, num_items_in_batch=step_labels, use_cache=False).loss


def _unrecorded_state(model: Any) -> dict[object, str]:
    """What a patch can change without setting an attribute. A write through `.data` shows only in the values."""
    cuda = torch.backends.cuda
    sdpa = cuda.flash_sdp_enabled(), cuda.cudnn_sdp_enabled(), cuda.mem_efficient_sdp_enabled()
    state: dict[object, str] = {"flags": repr((*sdpa, cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark))}
    for tensor in [*model.parameters(), *model.buffers()]:
        hooks = len(tensor._backward_hooks or ()) + len(tensor._post_accumulate_grad_hooks or ())
        state[id(tensor)] = repr((tensor.dtype, tensor.requires_grad, hooks, tensor.detach().sum().item()))
    return state
