"""Keeping a shadow in the state of the user's model, which may change between any two calls."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from functools import partial
from operator import attrgetter
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable
from transformers import PretrainedConfig

from sweeper.libraries import is_users, package_of
from sweeper.models.dropout import is_rate
from sweeper.models.edits import Edit, Missing, own_objects
from sweeper.models.structure import asks_for_input_gradient
from sweeper.models.traversal import hook_tables, modules_of, parameters_of, without_subclass_hooks
from sweeper.shadow import stand_in, watching
from sweeper.shadow.copying import HOOK_TABLES, ModelCopy, Rebinder, is_mirrored_container
from sweeper.shadow.watching import Watch

# Options may have read any other key of a config as they were applied. Saving a model writes most of these.
UNREAD_CONFIG_KEYS = {"use_cache", "problem_type", "dtype", "architectures", "transformers_version", "_name_or_path"}
# No forward pass reads these, and PEFT or TRL sets them anew for each generation.
UNREAD_ATTRIBUTES = {
    "prepare_inputs_for_generation",
    "generation_config",
    "_require_grads_hook",
    "_require_grads_hooks",
}
OWN_CHECKPOINTING = {"gradient_checkpointing", "_gradient_checkpointing_func"}
HOOK_FLAGS = ("_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks_with_kwargs")


class Mirror:
    """Passes cheap changes between a model and its copy, such as train flags, active adapters and dropout rates.

    Any other change makes it `stale`. Without a copy, the options are on the model itself, and only that is noted.
    """

    def __init__(
        self,
        model: nn.Module,
        model_copy: ModelCopy | None,
        option_edits: Iterable[Edit],
        decides_checkpointing: bool = False,
    ) -> None:
        """With `decides_checkpointing`, an option does, and so the model's own switch is not passed on."""
        self.model = model
        self.copy = model_copy
        self.stale: str | None = None  # why a new shadow is needed
        self._overridden = {(id(edit.owner), edit.place) for edit in option_edits} if model_copy else set()
        self._ignored = UNREAD_ATTRIBUTES | (OWN_CHECKPOINTING if decides_checkpointing and model_copy else set())
        self._modules = modules_of(model)
        self._weights = list(parameters_of(model))
        self._frozen = [weight for weight in self._weights if not weight.requires_grad]
        self._classes = list(dict.fromkeys(type(module) for module in self._modules))
        self._asked_for_gradients = {
            module for module in self._modules if any(map(asks_for_input_gradient, module._forward_hooks.values()))
        }
        self._outline = self._read_outline()

        owners = [*model_copy.modules, *model_copy.configs] if model_copy else own_objects(model)
        self._on_model = Watch(owners)
        self._originals = {id(model_copy.of(owner)): owner for owner in owners} if model_copy else {}
        self._on_copy = Watch(map(model_copy.of, _possible_writers(model_copy)) if model_copy else ())
        self._history: list[list[Edit]] = []  # the edits to the shadow in this micro-batch, between its calls
        self._rewound_to: int | None = None  # during a backward pass: how much of the history is in effect
        self._passes = 1  # that may have set attributes on the shadow in this micro-batch; the first is its check

    def pull(self) -> None:
        """Bring the shadow up to date with the model."""
        if self._rewound_to is not None:
            return
        if self._passes:
            self.push()
        self._passes += 1
        if self._read_outline() != self._outline:
            self.stale = self.stale or "a weight has been moved or cast, or a class has changed"
        # PEFT unfreezes whichever adapter is active, even for a reference pass without gradients.
        if torch.is_grad_enabled() and self._has_unfrozen():
            self.stale = self.stale or "a weight has been unfrozen"
        mirrored = []
        for edit in self._on_model.changes():
            if self._is_immaterial(edit):
                continue
            if self._needs_new_shadow(edit):
                self.stale = self.stale or f"`{_name_of(edit)}` has changed"
            elif self.copy:
                mirrored += self._pass_on(edit, self.copy.of(edit.owner))
            else:
                mirrored.append(edit)
        if mirrored:
            self._history.append(mirrored)
            self._on_copy.changes()

    def push(self) -> None:
        """Write what the shadow's forward pass has set, such as `self.aux_loss` or a rebound buffer, to the model."""
        for edit in self._on_copy.changes():
            is_options = isinstance(edit.owner, PretrainedConfig) and edit.place[0] not in UNREAD_CONFIG_KEYS
            if not (_is_structure(edit) or is_options):
                self._pass_on(edit, self._originals[id(edit.owner)])

    def note_replay(self) -> None:
        """The call since the last `pull` was a CUDA graph, so neither of its passes sets anything."""
        self._passes -= 1

    def accept(self) -> None:
        """Take the model's present structure as the one that the shadow was made for. A cell edits both itself."""
        self.pull()
        self.stale = None
        self._outline = self._read_outline()
        self._frozen = [weight for weight in self._frozen if not weight.requires_grad]

    def pin(self, outputs: Iterable[Tensor]) -> None:
        """Make the backward pass of the latest call run in its state, since a layer may be recomputed."""
        position = len(self._history)
        for output in outputs:
            if output.grad_fn:
                output.grad_fn.register_prehook(lambda _: self._rewind(position))

    def present_state(self) -> Callable[[], AbstractContextManager[None]]:
        """Returns a block in which the shadow is as it is now, for as long as this micro-batch lasts."""
        return partial(self._as_of, len(self._history))

    def end_micro_batch(self) -> None:
        """A stale shadow keeps its history: it is dropped at once, perhaps before the backward pass of its calls."""
        self._fast_forward()
        if self._passes:
            self.push()
        self._passes = 0
        if not self.stale:
            self._history.clear()

    @contextmanager
    def _as_of(self, position: int) -> Iterator[None]:
        if self._rewound_to is not None or position >= len(self._history):
            yield
            return
        self._rewound_to = len(self._history)
        self._seek(position)
        try:
            yield
        finally:
            self._fast_forward()

    def _rewind(self, position: int) -> None:
        self._passes += 1
        if self._rewound_to is None:
            if not self.copy:  # then the user's changes since the last call are in effect too
                self.pull()
            if position >= len(self._history):
                return
            self._rewound_to = len(self._history)
            Variable._execution_engine.queue_callback(self._fast_forward)
        self._seek(position)

    def _fast_forward(self) -> None:
        if self._rewound_to is not None:
            self._seek(len(self._history))
            self._rewound_to = None

    def _seek(self, position: int) -> None:
        assert self._rewound_to is not None
        for edits in reversed(self._history[position : self._rewound_to]):
            for edit in reversed(edits):
                watching.write(edit.owner, edit.place, edit.before)
        for edits in self._history[self._rewound_to : position]:
            for edit in edits:
                watching.write(edit.owner, edit.place, edit.after)
        self._rewound_to = position

    def _pass_on(self, edit: Edit, other: Any) -> list[Edit]:
        """Repeat an edit on the owner's counterpart, unless an option has put something else there."""
        before = watching.read(other, edit.place)
        if before is edit.after or (id(other), edit.place) in self._overridden:
            return []
        value = copy(edit.after) if is_mirrored_container(edit.owner, edit.after) else edit.after
        watching.write(other, edit.place, value)
        if edit.place[0] in HOOK_TABLES:
            for name in HOOK_FLAGS:
                vars(other)[name].update(vars(edit.owner)[name])
        return [Edit(other, edit.place, before, value)]

    def _is_immaterial(self, edit: Edit) -> bool:
        if edit.place[0] in self._ignored:
            return True
        if edit.place[0] == "_gradient_checkpointing_func" and self.copy:  # each switch makes a new one
            present = vars(self.copy.of(edit.owner)).get(edit.place[0])
            return not edit.owner.gradient_checkpointing or _is_same_call(present, edit.after)
        if edit.place[0] == "_parameters":
            return not self.copy  # FSDP exchanges weights for their gathered forms
        if asks_for_input_gradient(edit.after) and edit.owner in self._asked_for_gradients:
            return True  # TRL's preference trainers add one more for every batch
        if edit.place[0] in HOOK_TABLES:
            return edit.owner is self.model  # those have run by the time that a call gets to us
        return stand_in.behind(edit.before) is stand_in.behind(edit.after)

    def _needs_new_shadow(self, edit: Edit) -> bool:
        if type(edit.before) is type(edit.after) is bool and isinstance(edit.owner, nn.Module):  # hundreds at a time
            return False
        if isinstance(edit.after, MethodType | str | int | float | list) and _equal(edit.before, edit.after):
            return False
        if isinstance(edit.owner, PretrainedConfig):
            return edit.place[0] not in UNREAD_CONFIG_KEYS and not is_rate(edit.owner, edit.place[0])
        if not self.copy:
            return _is_structure(edit)
        return _is_structure(edit) or Rebinder(self.copy.counterparts)(edit.after) is not edit.after

    def _read_outline(self) -> list[list[Any]]:
        """What a shadow depends on, and no table shows."""
        outline: list[list[Any]] = [list(map(type, self._modules)), [kind.forward for kind in self._classes]]
        with without_subclass_hooks():
            outline.append(list(map(attrgetter("dtype", "device"), self._weights)))
            if self.copy:
                outline.append(list(map(torch.Tensor.data_ptr, self._frozen)))
        return outline

    def _has_unfrozen(self) -> bool:
        with without_subclass_hooks():
            return any(map(attrgetter("requires_grad"), self._frozen))


def _is_structure(edit: Edit) -> bool:
    """Whether an edit changes a module's children, weights, methods, or the user's hooks on it."""
    name = edit.place[0]
    if name in HOOK_TABLES:
        return any(hook is not Missing.value and is_users(hook) for hook in (edit.before, edit.after))
    return name in ("_modules", "_parameters") or callable(getattr(type(edit.owner), name, None))


def _possible_writers(model_copy: ModelCopy) -> list[Any]:
    """What a forward pass may set attributes of. torch's and PEFT's layers never set their own."""
    modules = model_copy.modules
    code = [*modules, *(module.forward for module in modules)]
    code += [hook for module in modules for table in hook_tables(module) for hook in table.values()]
    if any(map(is_users, code)):
        return [*modules, *model_copy.configs]
    return [*(module for module in modules if package_of(module) == "transformers"), *model_copy.configs]


def _is_same_call(before: object, after: object) -> bool:
    if not (isinstance(before, partial) and isinstance(after, partial)):
        return False
    return (before.func, before.args, before.keywords) == (after.func, after.args, after.keywords)


def _equal(before: object, after: object) -> bool:
    if isinstance(after, list) and any(isinstance(each, Tensor) for each in after):
        return False
    return type(before) is type(after) and before == after


def _name_of(edit: Edit) -> str:
    name = edit.place[0]
    return f"{type(edit.owner).__name__}.{edit.place[-1] if name in ('_modules', '_parameters') else name}"
