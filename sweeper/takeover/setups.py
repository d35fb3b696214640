"""Putting a cell's setup on the user's trainer.

The baseline gets nothing. A candidate or a twin gets the mixin, exactly as `sweeper run` would give it. The reference
and the yardstick keep the trainer's own step, in their dtype and without the script's speed-ups.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sweeper.errors import Unsupported
from sweeper.integrations import sharding
from sweeper.integrations.api import Applied
from sweeper.integrations.mixin import WinnerMixin, adopt, hand_over
from sweeper.integrations.model import unwrapped
from sweeper.integrations.run import models_of
from sweeper.models.structure import checkpoints_itself, drop_hub_kernels, switch_own_checkpointing
from sweeper.options.setup import Setup
from sweeper.records import Job, Winner
from sweeper.takeover import ranks
from sweeper.takeover.real_run import HAS_MIXIN
from sweeper.worker import memory, oom_fallbacks
from sweeper.worker.sketch import checksum


def checksum_of(trainer: Any) -> str:
    """Rank 0's, from which the others may be about to take their weights."""
    weights = torch.nn.ModuleList(models_of(trainer)).named_parameters()
    own = checksum({name: weight for name, weight in weights if not weight.is_meta}, trainer.args.device)
    return ranks.gather(own)[0]


def before_init(trainer: Any, args: Any, job: Job, as_written: bool) -> None:
    """Replace the script's speed arguments, which `Trainer.__init__` is about to fix."""
    machine, setup = job.prepared.machine, job.cell.choice.setup
    if isinstance(trainer, WinnerMixin):
        raise Unsupported(HAS_MIXIN)
    if args.device.type != machine.kind:
        raise Unsupported(
            f"it trains on the {args.device.type}, and the sweep on {machine.kind}. Set `device` to match"
        )
    if machine.capped and machine.memory_gb:
        memory.cap(machine.memory_gb)
    if as_written:
        return
    if not job.cell.choice.is_script:
        setup.require_support(job.prepared.context(setup, in_cell=True, is_twin="twin" in job.cell.roles))
    if not job.cell.timing:
        args.use_liger_kernel = False
    hand_over(args, _as_winner(job))


@contextmanager
def applied(trainer: Any, job: Job, as_written: bool) -> Iterator[None]:
    """Around `Trainer.train`. Afterwards `trainer.applied` is the model under the cell's setup."""
    if as_written or job.cell.choice.is_script:
        own_prepare = trainer._prepare_for_training

        def prepare(*args: Any) -> Any:  # by now `model_init` has run, and neither DDP nor FSDP has
            with _keeping_own_step(trainer, job, as_written):
                return own_prepare(*args)

        trainer._prepare_for_training = prepare
        yield
        return
    stored = {weight: weight.dtype for weight in trainer.model.parameters() if weight.requires_grad}
    facts = {"timed": bool(job.cell.timing), "is_twin": "twin" in job.cell.roles}
    adopt(trainer, _as_winner(job), strict=False, upcast_frozen=_must_upcast(trainer, job), **facts)
    for weight, dtype in stored.items() if job.cell.timing else ():
        if weight.dtype is not dtype:
            raise Unsupported(
                f"the script trains weights in {dtype}, and this precision would make them {weight.dtype}"
            )
    with trainer.dispatching():
        yield


@contextmanager
def _keeping_own_step(trainer: Any, job: Job, as_written: bool) -> Iterator[None]:
    """Around the wrapping of the trainer's model."""
    setup = Setup() if as_written else job.cell.choice.setup
    upcast = not as_written and _must_upcast(trainer, job)
    everyone = [Applied(model, setup) for model in models_of(trainer)]
    trainer.applied, trainer.winner = everyone[0], _as_winner(job)
    lives, sharded = [each._live for each in everyone], sharding.shards(trainer)
    for live in lives if sharded else ():
        live.device = trainer.args.device
    if as_written:
        yield
        return
    torch.compiler.set_stance("force_eager")
    for live in lives:
        live.keep_trainable, live.upcast_frozen, live.budget = True, upcast, setup.budget_tokens
        drop_hub_kernels(live.model)
        if sharded:
            sharding.cast_before_sharding(live, setup.precision)
        else:
            live.apply("precision", setup.precision)
        if live.causal_lm and live.model.config._attn_implementation != "eager":
            live.apply("attention", setup.attention)  # without flash, transformers' mask keeps packed examples apart
    model = unwrapped(trainer.model)
    can_checkpoint = getattr(model, "supports_gradient_checkpointing", False)
    if trainer.args.device.type == "cuda" and can_checkpoint and not checkpoints_itself(model):
        switch_own_checkpointing(model, on=True)
    yield
    for live in lives if sharded else ():
        live.apply("precision", sharding.PrecisionOfShards(**vars(setup.precision)))


def _must_upcast(trainer: Any, job: Job) -> bool:
    """Whether this is an untimed fp32 cell whose frozen weights are too large for fp32."""
    device = trainer.args.device
    if job.cell.timing or not job.cell.choice.setup.precision.exact or device.type != "cuda":
        return False
    models, memory_gb = torch.nn.ModuleList(models_of(trainer)), oom_fallbacks.device_gb(job.prepared.machine)
    return sharding.shards(trainer) or oom_fallbacks.place_frozen(models, device, memory_gb)


def _as_winner(job: Job) -> Winner:
    """The cell's setup in the form that the mixin takes."""
    prepared, choice = job.prepared, job.cell.choice
    return Winner(
        cell=job.cell.id,
        overrides=choice.overrides,
        tokens_per_s=None,
        speedup=None,
        peak_memory_gb=None,
        device=None,
        device_kind=prepared.machine.kind,
        lengths=prepared.lengths,
        setup=choice.setup,
        workload=prepared.workload,
        script=prepared.script,
        left_out={"budget": "it may be, and the cell then measures its memory without it"},
    )
