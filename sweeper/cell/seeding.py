"""Giving trainable tensors the same starting values in every cell."""

import torch

from sweeper.cell.loop import trainable
from sweeper.cell.origins import NEW_ROWS, Origins
from sweeper.kernels.shards import Shard

LORA_A_STD = 0.02


@torch.no_grad()
def seed_trainable(
    model: torch.nn.Module, seed: int, opened_std: float, origins: Origins | None = None, saved: bool = False
) -> None:
    """Give new tensors the same values in every cell. None stays zero, which would hide the gradients behind it.

    A `saved` adapter's tensors were loaded, not drawn.
    """
    present = trainable(model)
    origins = origins or Origins.unchanged(present)
    for name, weight in origins.read(present).items():
        drawn_by_peft = not saved and (".lora_A." in name or ".lora_embedding_B." in name)
        shard = Shard.of(weight)
        if drawn_by_peft or not (shard.anywhere() or name.endswith(NEW_ROWS)):
            std = LORA_A_STD if drawn_by_peft else opened_std
            origins.write(present, name, shard.normal(f"{seed}/{name}", std))
