"""The setups of a user's command that sweeper does not choose: the baseline, the reference and the yardstick."""

from dataclasses import replace

from sweeper.options.attention import Attention
from sweeper.options.budget import Budget
from sweeper.options.checkpointing import Checkpointing, CheckpointMode
from sweeper.options.kernels import Kernels
from sweeper.options.precision import Dtype, Precision
from sweeper.options.setup import SETUP_GROUPS, Setup
from sweeper.options.trainer import Trainer, TrainerKind
from sweeper.records import Choice, Prepared


def as_written(prepared: Prepared) -> Choice:
    """The baseline. Its setup describes the script, and none of it is applied."""
    assert prepared.script
    return _own_step(prepared, prepared.script.precision, prepared.script.checkpointing)


def plain(prepared: Prepared, dtype: Dtype) -> Choice:
    """The trainer's own step in this dtype, without the script's speed-ups. In bf16 it is pure if the script is."""
    assert prepared.script
    pure = prepared.script.precision.pure and dtype is not Dtype.fp32
    return _own_step(prepared, Precision(dtype, pure), checkpointing=True)


def _own_step(prepared: Prepared, precision: Precision, checkpointing: bool) -> Choice:
    assert prepared.script
    mode = CheckpointMode.full if checkpointing else CheckpointMode.none
    budget = Budget(prepared.script.largest_batch_tokens)
    trainer = Trainer(TrainerKind.script)
    setup = Setup(precision, Kernels(fla=False), Checkpointing(mode), budget, trainer=trainer)
    setup = replace(setup, attention=Attention().resolve(prepared.context(setup)))
    name = "tf32" if precision.tf32 else f"{precision.dtype}{'-pure' * precision.pure}"
    names = dict.fromkeys(SETUP_GROUPS, "script") | {"precision": name, "checkpointing": mode.value}
    return Choice(setup, [f"{group}={name}" for group, name in names.items()])
