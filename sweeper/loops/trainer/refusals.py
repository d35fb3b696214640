"""The ways of distributing a training under which no winner can run."""

import os
from typing import Any

from sweeper.errors import BadInput

ADVICE = "Use DDP or FSDP2, under torchrun or `accelerate launch`."


def refuse_deepspeed(args: Any) -> None:
    """The arguments need not be complete, so this can come before DeepSpeed is imported or starts its processes."""
    if args.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        raise BadInput(f"The trainer uses DeepSpeed, which sweeper does not support. {ADVICE}")


def refuse_layout(trainer: Any) -> None:
    if trainer.args.n_gpu > 1:
        advice = "Show the process one GPU, or start it with torchrun for DDP."
        raise BadInput(f"The trainer uses DataParallel, which sweeper does not support. {advice}")
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    uses = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP1": trainer.is_fsdp_enabled and not getattr(trainer.accelerator, "is_fsdp2", False),
        "tensor parallelism": trainer.get_tp_size() > 1,
        "context parallelism": any(getattr(layout, size, 1) > 1 for size in ("cp_size", "sp_size")),
    }
    name = next((name for name, used in uses.items() if used), None)
    if name:
        raise BadInput(f"The trainer uses {name}, which sweeper does not support. {ADVICE}")
