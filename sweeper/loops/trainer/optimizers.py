"""The optimizer that a trainer has made, or was given."""

from typing import Any

from sweeper.loops import eight_bit

NOT_FUSED = "of a trainer's optimizers, only `optim=adamw_torch` gets a fused form"


def optimizer_of(trainer: Any) -> Any:
    """Without Accelerate's wrapper."""
    return getattr(trainer.optimizer, "optimizer", trainer.optimizer)


def is_fused(optimizer: Any) -> bool:
    """Whether it updates many weights in one launch."""
    return any(group.get("fused") for group in optimizer.param_groups) or eight_bit.can_join(optimizer)


def put_optimizer_in_train_mode(trainer: Any) -> None:
    """The stock step begins with this, since a schedule-free optimizer holds other weights in evaluation."""
    if callable(getattr(trainer.optimizer, "train", None)):
        trainer.optimizer.train()
