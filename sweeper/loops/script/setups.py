"""Putting a cell's setup on the user's trainer.

The baseline gets nothing, and a candidate exactly what `sweeper run` would give it. The other cells are about rounding,
so the model itself is first cast to their dtype. A twin then gets its setup like a candidate, while the reference and
the yardstick keep the trainer's own step, without the script's speed-ups.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from sweeper.cell import oom_fallbacks
from sweeper.cell.origins import Inventory
from sweeper.cell.sketch import checksum
from sweeper.errors import Unsupported
from sweeper.loops.commands import drop_speed_ups, is_as_written, replace_autocast, require_device
from sweeper.loops.script.real_run import HAS_MIXIN
from sweeper.loops.trainer.mixin import WinnerMixin
from sweeper.loops.trainer.run import Run
from sweeper.loops.trainer.steps import models_of, shards
from sweeper.loops.trainer.wrapping import wrapped
from sweeper.options.precision import Precision
from sweeper.options.setup import Setup
from sweeper.records import Job, Winner
from sweeper.runtime import ranks
from sweeper.shadow import install
from sweeper.shadow.copying import uncompiled
from sweeper.shadow.sharding import is_sharded
from sweeper.workloads.applied import AppliedSetup


@dataclass(init=False)
class Placement:
    """A cell's setup on a trainer. It is complete once the trainer has prepared its model."""

    everyone: list[AppliedSetup]  # the user's own models, the trained one first, with whatever the cell has done
    run: Run | None = None  # for a candidate or a twin
    inventory: Inventory | None = None  # of the model before the user's own code in the setup has rearranged it


def checksum_of(trainer: Any) -> str:
    """Checksum of rank 0's weights; other ranks may not have loaded yet."""
    weights = torch.nn.ModuleList(models_of(trainer)).named_parameters()
    own = checksum({name: weight for name, weight in weights if not weight.is_meta}, trainer.args.device)
    return ranks.gather(own)[0]


def before_init(trainer: Any, args: Any, job: Job) -> None:
    if isinstance(trainer, WinnerMixin):
        raise Unsupported(HAS_MIXIN)
    require_device(args.device, job)
    if not job.cell.timing:
        args.use_liger_kernel = False


def _drop_mixed_precision(trainer: Any, job: Job) -> None:
    """Switch the script's mixed precision off in an untimed cell of another dtype.

    It is done on the trainer's accelerator, since the script may have fixed accelerate's global state before.
    """
    accelerator = trainer.accelerator
    if job.cell.timing or accelerator.mixed_precision == job.cell.choice.setup.precision.dtype:
        return
    accelerator.native_amp = False
    accelerator.scaler = None
    if trainer.is_fsdp_enabled:
        accelerator.state.fsdp_plugin.mixed_precision_policy = None


@contextmanager
def placed(trainer: Any, job: Job) -> Iterator[Placement]:
    """The block of `Trainer.train`."""
    placement = Placement()
    cell = job.cell
    setup = job.cell.choice.setup
    if not (is_as_written(job) or cell.choice.is_script):
        setup.require_support(job.prepared.context(setup, in_cell=True, is_twin="twin" in cell.roles))
    _drop_mixed_precision(trainer, job)
    placement.everyone = []
    with ExitStack() as stack:
        if job.goes_on:
            stack.callback(_undo, placement)
        facts = {"timed": bool(cell.timing), "is_twin": "twin" in cell.roles}
        if not (is_as_written(job) or cell.choice.is_script):
            placement.run = Run(trainer, _as_winner(job), cell_facts=facts)
            placement.inventory = Inventory(trainer.model) if cell.choice.setup.user_code else None
            stack.enter_context(placement.run.attached())
        stack.enter_context(wrapped(trainer, "_inner_training_loop", partial(_prepare, trainer, job, placement, facts)))
        yield placement


def _undo(placement: Placement) -> None:
    for applied in placement.everyone:
        applied.undo()


def _prepare(
    trainer: Any,
    job: Job,
    placement: Placement,
    facts: dict[str, Any],
    own_loop: Callable[..., Any],
    /,
    **keywords: Any,
) -> Any:
    """Cast the models for an untimed cell, and run the trainer's loop.

    By now `model_init` has run, but not DDP or FSDP.
    """
    setup = Setup() if is_as_written(job) else install.only(job.cell.choice.setup, ["attention"])
    everyone = [install.bare(model, setup, keep_trainable=True) for model in models_of(trainer)]
    placement.everyone = everyone
    if shards(trainer):  # it may be on no device yet
        for applied in everyone:
            applied.device = trainer.args.device
    if job.cell.timing:
        return own_loop(**keywords)

    facts["upcast_frozen"] = upcast = _must_upcast(trainer, job)
    for model, applied in zip(models_of(trainer), everyone, strict=True):
        applied.budget = setup.budget_tokens
        applied.upcast_frozen = upcast
        _cast(applied, setup.precision, will_be_sharded=shards(trainer))
        if not trainer.accelerator.native_amp:
            replace_autocast(uncompiled(model), applied)
        if not placement.run:
            drop_speed_ups(applied)
    return own_loop(**keywords)


def after_preparing(trainer: Any, job: Job, placement: Placement) -> None:
    """Apply an untimed cell's precision to models that FSDP has now sharded."""
    if shards(trainer) and not (placement.run or job.cell.timing):
        for applied in placement.everyone:
            applied.apply("precision", applied.setup.precision)


def _cast(applied: AppliedSetup, precision: Precision, will_be_sharded: bool) -> None:
    """FSDP fixes the dtypes of its shards, so there frozen weights that stay in 16 bits are upcast on use."""
    if not will_be_sharded:
        applied.apply("precision", precision)
        return
    applied.owns_weights = False
    dtypes = precision.weight_dtypes(applied.model, applied.device, keep_trainable=True)
    for weight, dtype in dtypes.items():
        if not is_sharded(applied.model) and (weight.requires_grad or not applied.upcast_frozen):
            weight.data = weight.data.to(dtype)
        elif weight.requires_grad and weight.element_size() == 2 and precision.exact:
            raise Unsupported("the trainable weights were sharded in 16 bits, before the trainer was given them")


def _must_upcast(trainer: Any, job: Job) -> bool:
    """Whether this is an untimed fp32 cell whose frozen weights are too large for fp32."""
    device = trainer.args.device
    if job.cell.timing or not job.cell.choice.setup.precision.exact or device.type != "cuda":
        return False
    models = torch.nn.ModuleList(models_of(trainer))
    memory_gb = oom_fallbacks.device_gb(job.prepared.machine)
    return shards(trainer) or oom_fallbacks.place_frozen(models, device, memory_gb)


def _as_winner(job: Job) -> Winner:
    """The cell's setup in the form that a `Run` takes."""
    winner = Winner.unmeasured(job.cell.choice, job.check)
    winner.script = job.prepared.script
    winner.left_out = {"budget": "it may be, and the cell then measures its memory without it"}
    return winner
