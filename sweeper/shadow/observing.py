"""Running one trial of the start-up check on an fp32 copy of the model, and comparing two such runs."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Protocol
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sweeper.batching.unpadding import Packing, Unpadding
from sweeper.cell.routing import Choices, Routing
from sweeper.cell.sketch import sketch
from sweeper.config import Check
from sweeper.judge import distances, equivalence
from sweeper.kernels import generators
from sweeper.models import structure
from sweeper.models.dropout import without_dropout
from sweeper.models.precise_head import precise_head
from sweeper.models.surroundings import Surroundings
from sweeper.options.checkpointing import CheckpointMode
from sweeper.options.fusion import Fusion
from sweeper.options.precision import Dtype, Precision
from sweeper.options.setup import Setup
from sweeper.records import Sketches, Vector
from sweeper.shadow import install, switches
from sweeper.shadow.private import Leaves, PrivateCopy
from sweeper.workloads.applied import AppliedSetup

# These would do nothing in fp32, change the process, or compile or capture all over again. Graphs check themselves.
NOT_COMPARED = ("precision", "budget", "compile", "graphs", "deterministic")

Backward = Callable[[Tensor], None]


@dataclass
class Subject:
    """What a trial runs on."""

    root: Any  # the copy of the user's model, with any wrapper of PEFT's
    applied: AppliedSetup
    unpadding: Unpadding
    is_twin: bool  # otherwise it has no option, and shows what the script computes
    groups: Collection[str] = ()  # that the twin is to show, with those that do nothing in it by themselves

    def as_written(self) -> AbstractContextManager[None]:
        """The block in which the model is called on batches as the script has them."""
        return self.unpadding.handling(Packing.none)


@dataclass
class Outputs:
    """Sketches of what a trial has computed, by name."""

    real: dict[str, Vector]  # without the padded positions
    whole: dict[str, Vector] = field(default_factory=dict)
    input_gradients: dict[str, Tensor] = field(default_factory=dict)


class Trial(Protocol):
    """A piece of training that the script's way and the setup's way must compute alike."""

    def run(self, subject: Subject, backward: Backward) -> Outputs:
        """Compute it, and pass each loss to `backward`."""

    def smaller(self) -> "Trial | None":
        """The same trial in less memory, if there is one."""


@dataclass
class Observation:
    outputs: Outputs
    gradients: Sketches
    drew_random_numbers: bool
    hook_calls: list[tuple[str, list[torch.Size]]]  # of the first forward pass
    written: str | None  # a piece of its own state that the model wrote in that pass
    wrote_outside: bool  # of its modules' attributes and buffers
    removed_padding: bool

    @property
    def is_finite(self) -> bool:
        sketches = (*self.outputs.real.values(), *self.gradients.gradients.values())
        return all(np.isfinite(each).all() for each in sketches)


@dataclass
class Bench:
    """The user's model, with all that its fp32 copies have in common."""

    model: nn.Module
    leaves: Leaves
    trusted_hooks: frozenset[int] = frozenset()
    patch_has_loss: bool = False
    guarded: bool = True  # prove that a plain copy computes alone, and in fp32
    routing: Choices = field(default_factory=dict)  # the experts that the latest plain run chose

    def plain(self, trial: Trial, seed: int = 0, scale: float = 1) -> Observation:
        """The trial as the script computes it. `scale` multiplies its losses."""
        setup = Setup(Precision(Dtype.fp32))
        with self._subject(setup, [], is_twin=False) as (model_copy, subject):
            guard = model_copy.guard() if self.guarded else nullcontext()
            self.routing = {}
            return self._observe(trial, model_copy, subject, guard, seed, scale)

    def twin(self, trial: Trial, setup: Setup, groups: Collection[str]) -> Observation:
        """The trial under the fp32 form of these groups, in which they act on short batches too."""
        with self._subject(*_twin_of(setup, groups), is_twin=True) as (model_copy, subject):
            subject.groups = groups
            return self._observe(trial, model_copy, subject, nullcontext(), seed=0, scale=1)

    def in_channels_last(self, trial: Trial) -> Observation:
        """The trial under that option alone, which a twin lacks."""
        setup = Setup(Precision(Dtype.fp32), fusion=Fusion(channels_last=True))
        with self._subject(setup, ["fusion"], is_twin=True) as (model_copy, subject):
            return self._observe(trial, model_copy, subject, nullcontext(), seed=0, scale=1)

    def proofs(self, setup: Setup, groups: Collection[str]) -> list[str]:
        """The proofs that the fp32 form of these groups acts on the model."""
        with self._subject(*_twin_of(setup, groups), is_twin=True) as (_, subject):
            return subject.applied.proofs

    @contextmanager
    def _subject(self, setup: Setup, groups: list[str], is_twin: bool) -> Iterator[tuple[PrivateCopy, Subject]]:
        device = install.device_of(self.model)
        with ExitStack() as stack:
            stack.enter_context(generators.forked(device))
            stack.enter_context(switches.kept())
            stack.enter_context(patch.dict(os.environ, TRITON_F32_DEFAULT="ieee"))
            stack.enter_context(torch.autocast(device.type, enabled=False))
            model_copy = PrivateCopy(self.model, self.leaves, self.trusted_hooks)
            stack.callback(model_copy.dissolve)
            _prepare_for_fp32(model_copy.root, device)
            stack.enter_context(without_dropout(model_copy.root))

            options = {group: setup.options[group].on_short_batches() for group in ("precision", *groups)}
            facts = {"is_twin": True, "probes_precision": False, "budget": setup.budget.tokens or 1}
            applied, unpadding = install.install(model_copy.root, setup, options, self.patch_has_loss, **facts)
            stack.callback(applied.leave_process)
            stack.enter_context(precise_head(applied.model))
            yield model_copy, Subject(model_copy.root, applied, unpadding, is_twin)

    def _observe(
        self, trial: Trial, model_copy: PrivateCopy, subject: Subject, guard: Any, seed: int, scale: float
    ) -> Observation:
        device = subject.applied.device
        written = model_copy.watch()
        surroundings = Surroundings(model_copy.root)
        model_copy.hook_calls.clear()
        effects: list[tuple[list[Any], str | None, bool]] = []

        def end_first_forward_pass() -> None:
            if not effects:
                guarding.close()
                outside = surroundings.written()
                effects.append((list(model_copy.hook_calls), written() or outside, bool(outside)))

        def backward(loss: Tensor) -> None:
            end_first_forward_pass()
            if loss.requires_grad:
                with torch.autograd.set_multithreading_enabled(False):
                    (loss * scale).backward()

        routing = Routing(subject.applied, exact=True, recorded=self.routing if subject.is_twin else None)
        try:
            with generators.forked(device, seed), routing.during("check"), ExitStack() as guarding:
                before = generators.Generators(device)
                guarding.enter_context(guard)
                outputs = trial.run(subject, backward)
                end_first_forward_pass()
                drew = generators.Generators(device) != before
            if not subject.is_twin:
                self.routing = routing.choices
            named = subject.root.named_parameters()
            gradients = {name: weight.grad for name, weight in named if weight.grad is not None}
            sketches = _sketches(gradients | outputs.input_gradients, scale)
        finally:
            surroundings.restore()
            for leaf in self.leaves.values():
                leaf.grad = None
        return Observation(outputs, sketches, drew, *effects[0], subject.unpadding.removed)


def difference(own: Observation, true: Observation, check: Check, noise: Callable[[], Observation]) -> str | None:
    """How an fp32 run differs from the true one, by the judge's rule for twins.

    `noise` repeats the true run with other rounding. It is asked only if a gradient would fail without it.
    """
    if own.hook_calls != true.hook_calls:
        pairs = zip([*true.hook_calls, None], [*own.hook_calls, None], strict=False)
        name, _ = next(expected or found for expected, found in pairs if expected != found)  # type: ignore[misc]
        return f"the hook on `{name}` would see other calls or shapes"
    why = difference_in_outputs(own, true, check)
    if why:
        return why

    found = distances.without(distances.measure(own.gradients, true.gradients, []), check.exclude)
    if not found.names or not any(equivalence.logic(found, check)):
        return None
    by_name = distances.rounding_noise(noise().gradients.gradients, true.gradients.gradients)
    found.noise = [by_name.get(name, 0) for name in found.names]
    return next((failure.message for failure in equivalence.logic(found, check)), None)


def difference_in_outputs(own: Observation, true: Observation, check: Check) -> str | None:
    for name, error in output_errors(own.outputs.real, true.outputs.real).items():
        if not error <= check.logic_tolerance:
            return equivalence.off_by(name, error, check.logic_tolerance)
    return None


def output_errors(own: dict[str, Vector], true: dict[str, Vector]) -> dict[str, float]:
    errors = dict.fromkeys(own.keys() ^ true.keys(), 1.0)
    for name in true.keys() & own.keys():
        same_shape = own[name].shape == true[name].shape
        errors[name] = distances.relative_error(own[name], true[name]) if same_shape else 1.0
    return dict(sorted(errors.items()))


def _twin_of(setup: Setup, groups: Collection[str]) -> tuple[Setup, list[str]]:
    """The fp32 form of a setup, and those of its groups that act in it."""
    twin = replace(install.only(setup, groups).twin(), compile=Setup().compile)
    skipped = set(NOT_COMPARED)
    if twin.checkpointing.mode is CheckpointMode.none:  # which would switch off that of `_prepare_for_fp32`
        skipped.add("checkpointing")
    return twin, [group for group in groups if group not in skipped]


def _sketches(gradients: dict[str, Tensor], scale: float) -> Sketches:
    gradients = {name: each.to_dense() if each.is_sparse else each for name, each in gradients.items()}
    sketched = {name: sketch(name, gradient) / scale for name, gradient in gradients.items()}
    sizes = {name: gradient.numel() for name, gradient in gradients.items()}
    return Sketches(0.0, np.zeros(0), sketched, sizes)


def _prepare_for_fp32(root: nn.Module, device: torch.device) -> None:
    """Replace flash attention, which has no fp32 form, and on a GPU checkpoint every layer.

    Autograd would otherwise keep each upcast weight: 15 GB for a model of 4B.
    """
    for module in root.modules():
        if isinstance(module, PreTrainedModel) and "flash" in str(module.config._attn_implementation):
            module.set_attn_implementation("sdpa" if module._supports_sdpa else "eager")
    inner = install.unwrapped(root)
    can_checkpoint = getattr(inner, "supports_gradient_checkpointing", False)
    if device.type == "cuda" and can_checkpoint and not structure.checkpoints_itself(inner):
        structure.switch_own_checkpointing(inner, on=True)
