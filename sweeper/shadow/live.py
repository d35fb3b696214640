"""The modules that compute a setup's real training steps."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sweeper.batching.unpadding import Unpadding
from sweeper.config import Check
from sweeper.errors import Unsupported
from sweeper.kernels import generators
from sweeper.kernels.varlen import CUDNN_SHORTEST
from sweeper.models.edits import Edit, Edits, own_objects
from sweeper.models.structure import in_eval_mode
from sweeper.options.precision import Precision
from sweeper.options.setup import Setup
from sweeper.shadow import install, sharding, switches, watching
from sweeper.shadow.copying import Hook, ModelCopy, uncompiled
from sweeper.shadow.mirror import Mirror
from sweeper.shadow.patching import patch_on
from sweeper.workloads.applied import AppliedSetup

KERNEL_CHECK_LENGTHS = (CUDNN_SHORTEST + 53, 149)


@dataclass
class Plan:
    """What a live shadow is to run."""

    setup: Setup
    groups: Collection[str]
    script_precision: Precision
    with_head: bool  # the loss will be ours to compute
    longest: int  # the most tokens in an example so far
    facts: dict[str, Any]  # fields of `Target`


class Live:
    """A setup's options on a copy of the user's model.

    FSDP allows no second tree, so on a sharded model the options are edits that `switch_on` makes and `switch_off`
    takes back.
    """

    applied: AppliedSetup
    unpadding: Unpadding

    def __init__(self, model: nn.Module, plan: Plan, limits: Check) -> None:
        self.model = uncompiled(model)
        self.plan = plan
        self.in_place = sharding.is_sharded(model)
        self.is_on = False
        self.copies: dict[Tensor, Tensor] = {}  # by frozen weight: its values in the setup's dtype
        self._hooks_muted = True
        self._model_copy = None
        self.root: Any = self.model
        patched = patch_on(model)
        if not self.in_place:
            if install.reads_tokens(install.unwrapped(model)) and not plan.facts.get("upcast_frozen"):
                self.copies = _frozen_copies(self.model, plan.setup.precision)
            self._model_copy = ModelCopy(model, self.copies, self._shared_hook, patched.hooks)
            self.root = self._model_copy.root

        self._edits = Edits(own_objects(self.root))
        try:
            with self._edits, switches.kept() as before, self.probing():
                options = {group: plan.setup.options[group] for group in ("precision", *plan.groups)}
                self.applied, self.unpadding = install.install(
                    self.root, plan.setup, options, patched.has_loss, **plan.facts
                )
                self._switches = switches.changed(before, switches.read())
                self._prove(plan, limits)
        except BaseException:
            self._edits.revert()
            raise
        if plan.setup.precision == plan.script_precision:  # then the script's own switches are right
            self._switches = {name: value for name, value in self._switches.items() if name not in switches.TF32}
        self._outer_switches: switches.Switches = {}
        self.mirror = Mirror(self.model, self._model_copy, self._edits, "checkpointing" in self.applied.changes)
        if self.in_place:
            self._edits.revert()

    def switch_on(self) -> None:
        """Enter a training step."""
        if self.is_on:
            return
        if self.in_place:
            if not all(_holds_before(edit) for edit in self._edits):
                self.mirror.stale = "the script has replaced a part of the model"
                return
            self._edits.redo()
        if self._switches:
            self._outer_switches = {name: value for name, value in switches.read().items() if name in self._switches}
            switches.write(self._switches)
        self.is_on = True

    def switch_off(self, ends_micro_batch: bool = True) -> None:
        if not self.is_on:
            return
        self.is_on = False
        if ends_micro_batch:
            self.mirror.end_micro_batch()
        if self.in_place:
            self._edits.revert()
        if self._switches:
            switches.write(self._outer_switches)

    def update(self) -> None:
        """Follow the user's model. A frozen weight can be written unseen, so its copy is made again."""
        if not self.is_on:
            return
        self.mirror.pull()
        if self.copies and not self.mirror.stale:
            # Through `data`, or the earlier calls of this micro-batch would find their saved weights modified.
            torch._foreach_copy_([copy.data for copy in self.copies.values()], [own.data for own in self.copies])

    def close(self) -> None:
        """Leave the process as it was. Graphs that have been built on this shadow can still run their backward pass."""
        self.switch_off()
        with switches.kept():
            self.applied.leave_process()

    @property
    def extra_bytes(self) -> int:
        """The memory that it holds between steps, beside the model's own."""
        applied = self.applied
        cache_bytes = applied.decoder.cache_bytes if applied.decoder else 0
        return (
            applied.pooled_bytes
            + applied.kept_bytes()
            + cache_bytes
            + sum(copy.nbytes for copy in self.copies.values())
        )

    @contextmanager
    def probing(self) -> Iterator[None]:
        """A block in which any part of the model can run on made-up tokens, unseen by the user's hooks and seeds."""
        with ExitStack() as stack:
            stack.enter_context(generators.forked(install.device_of(self.model)))
            stack.enter_context(sharding.gathered_on_use(self.model) if self.in_place else nullcontext())
            stack.enter_context(torch.enable_grad())
            stack.callback(setattr, self, "_hooks_muted", False)
            self._hooks_muted = True
            yield

    def _prove(self, plan: Plan, limits: Check) -> None:
        """Compare the kernels that have no fp32 form with their reference implementations, as a cell does."""
        applied = self.applied
        if plan.with_head and not applied.external_loss:
            applied.head  # noqa: B018 - calibrating it runs the model
        if applied.device.type != "cuda" or not (applied.attends_by_bounds or applied.setup.kernels.fla):
            return
        lengths = [min(plan.longest, length) for length in KERNEL_CHECK_LENGTHS]
        with applied.autocast():
            # A kernel draws other dropout masks than its reference does.
            with torch.no_grad(), in_eval_mode(applied.model), applied.checks.record():
                install.forward_examples(applied, lengths)
            if applied.replays:  # the first capture raises if the model cannot be replayed
                install.forward_examples(applied, lengths[1:])
        applied.checks.compare()
        for name, error in applied.checks.errors.items():
            if error > limits.stand_in_tolerance:
                raise Unsupported(f"{name} is off by {error:.2g}")
        applied.checks.errors = {}

    def _shared_hook(self, module: nn.Module, hook: Hook) -> Hook:
        return torch.compiler.disable(partial(self._call_hook, module, hook))

    def _call_hook(self, module: nn.Module, hook: Callable[..., Any], _: nn.Module, *given: Any) -> Any:
        """Call the user's own hook with the user's own module, which it may use as a key, read or write."""
        if self._hooks_muted:
            return None
        self.mirror.push()
        result = hook(module, *given)
        self.mirror.pull()
        return result


def _frozen_copies(model: nn.Module, precision: Precision) -> dict[Tensor, Tensor]:
    """Copies of the frozen weights that the precision wants in another dtype. A pure one takes them as they are."""
    if precision.pure or not (precision.copies and precision.autocast):
        return {}
    dtypes = precision.weight_dtypes(model, install.device_of(model))
    return {
        weight: nn.Parameter(weight.detach().to(dtype), requires_grad=False)
        for weight, dtype in dtypes.items()
        if not weight.requires_grad and weight.dtype not in (dtype, precision.torch_dtype)
    }


def _holds_before(edit: Edit) -> bool:
    """Whether an edit's place is as the option found it."""
    if edit.place == ("__class__",):
        return type(edit.owner) is edit.before
    return watching.read(edit.owner, edit.place) is edit.before
