"""A winner's `kernels.patch`. It is an edit that the user has asked for, so it goes on their own model, and stays."""

from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from sweeper.cell.sketch import sketch
from sweeper.config import Check
from sweeper.errors import BadInput, Unsupported
from sweeper.kernels import generators
from sweeper.models.traversal import foreign_hooks
from sweeper.options.kernels import Kernels
from sweeper.options.setup import Setup
from sweeper.records import IGNORED, Sketches
from sweeper.shadow import install
from sweeper.shadow.observing import Backward, Bench, Observation, Outputs, Subject, difference
from sweeper.shadow.private import private_leaves

LENGTHS = (67, 29)  # of the two rows on which a patch is compared with the bare model
SHIFTS = 101  # rows into which the gradients of the embedded tokens are summed
EMBEDDINGS = "the embeddings"


@dataclass(frozen=True)
class Patched:
    name: str | None = None
    hooks: frozenset[int] = frozenset()  # the ids of those that it registered
    has_loss: bool = False  # it has taken over the model's loss
    proofs: tuple[str, ...] = ()


_PATCHED = WeakKeyDictionary[nn.Module, Patched]()


def patch_on(model: nn.Module) -> Patched:
    return _PATCHED.get(install.unwrapped(model), Patched())


def require_patchable(model: nn.Module, setup: Setup) -> None:
    name = setup.kernels.patch
    present = patch_on(model).name
    if name and present not in (None, name):
        raise BadInput(f"This model already has the patch {present}. Load it afresh for {name}.")
    if name and not present and getattr(install.unwrapped(model), "peft_config", None):
        raise BadInput(
            f"{name} was checked on a model without adapters. "
            "Call sweeper.apply(model, winner, add_adapter=...) on the bare model first."
        )


def apply_patch(model: nn.Module, setup: Setup, limits: Check) -> None:
    """Apply the setup's patch, unless the model has it. It may have changed since the sweep, so it is checked again."""
    require_patchable(model, setup)
    inner = install.unwrapped(model)
    name = setup.kernels.patch
    if not name or patch_on(model).name:
        return
    true = _observe(inner, frozenset())
    hooks = foreign_hooks(inner)
    target = install.bare(inner, setup)
    with generators.forked(target.device):
        target.apply("kernels", Kernels(patch=name))
    added = frozenset(foreign_hooks(inner) - hooks)
    own = replace(_observe(inner, added), hook_calls=true.hook_calls)
    why = difference(own, true, limits, lambda: true)
    if why and target.changes["kernels"].irreversible:
        raise BadInput(f"With {name}, {why}. It has changed the model's weights, so load the model afresh.")
    if why:
        target.undo()
        raise Unsupported(f"with {name}, {why}")
    _PATCHED[inner] = Patched(name, added, bool(target.external_loss), tuple(target.proofs))


def _observe(model: nn.Module, trusted_hooks: frozenset[int]) -> Observation:
    """The loss of a padded batch and the gradient of its embeddings. A patch may rename any weight, but not those."""
    found = Bench(model, private_leaves(model), trusted_hooks, guarded=False).plain(_PaddedBatch())
    gradients = found.gradients
    kept = Sketches(0.0, gradients.token_losses, {EMBEDDINGS: gradients.gradients[EMBEDDINGS]}, {})
    kept.sizes[EMBEDDINGS] = gradients.sizes[EMBEDDINGS]
    return replace(found, gradients=kept)


class _PaddedBatch:
    def run(self, subject: Subject, backward: Backward) -> Outputs:
        model = subject.root
        device = subject.applied.device
        embed = model.get_input_embeddings()
        vocabulary, width = embed.weight.shape
        columns = torch.arange(LENGTHS[0], device=device)
        ids = torch.stack([columns, columns + LENGTHS[0]]) * 7 % vocabulary
        real = columns < torch.tensor(LENGTHS, device=device)[:, None]
        shift = torch.zeros(SHIFTS, width, device=device, requires_grad=True)

        def shifted(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            return output + shift[args[0] % SHIFTS]  # by token, since a patch may pad or unpad its input

        inputs = {"input_ids": ids, "attention_mask": real.long(), "labels": ids.where(real, IGNORED)}
        with embed.register_forward_hook(shifted):
            loss = model(**inputs, num_items_in_batch=200, use_cache=False).loss
        backward(loss)
        assert shift.grad is not None
        return Outputs({"the loss": sketch("loss", loss.detach())}, input_gradients={EMBEDDINGS: shift.grad})

    def smaller(self) -> None:
        return None
