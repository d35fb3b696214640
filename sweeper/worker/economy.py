"""Making an fp32 cell fit wherever its 16-bit setup does. Only untimed cells economise: all of this is slow."""

import gc
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from sweeper.errors import is_out_of_memory
from sweeper.records.config.setup import CheckpointMode
from sweeper.setups import widening
from sweeper.setups.language import CausalLM
from sweeper.worker.training import Training

T = TypeVar("T")

WIDE_SHARE, STORED_SHARE = 0.5, 0.8  # of the device, the most that frozen weights may take in fp32, and as stored
SMALL_CHUNK = 256


def place_frozen(model: Any, device: torch.device, memory_gb: float) -> bool:
    """Whether frozen weights must stay narrow. If so, they are moved to where there is room for them."""
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    if 4 * sum(weight.numel() for weight in frozen) <= WIDE_SHARE * memory_gb * 1e9:
        return False
    fit = sum(weight.nbytes for weight in frozen) <= STORED_SHARE * memory_gb * 1e9
    for weight in frozen:
        weight.data = weight.data.to(device if fit else "cpu")
    return True


class Economy:
    def __init__(self, training: Training, step_tokens: int) -> None:
        self.training = training
        self.taken: list[str] = []
        self.uncovered: dict[str, str] = {}  # the measures that change what a twin checks
        self._measures = self._each_measure(step_tokens)

    def attempt(self, work: Callable[[], T]) -> T:
        while True:
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error) or not (measure := next(self._measures, None)):
                    raise
                self.taken.append(f"memory: {measure}")
            self.training.discard()
            gc.collect()
            torch.cuda.empty_cache()

    def _each_measure(self, step_tokens: int) -> Iterator[str]:
        """Those that change the least come first."""
        recipe = self.training.recipe
        narrows = recipe.setup.precision.exact and recipe.device.type == "cuda"
        if recipe.checkpointer.mode is not CheckpointMode.full:
            recipe.checkpointer.checkpoint_all()
            self.uncovered["layers"] = "for lack of memory, the twin checkpointed every layer"
            yield "every layer was checkpointed"
        if recipe.device.type == "cuda":
            if narrows:
                widening.widen_on_use(recipe.model, recipe.device)
            recipe.offload = True
            if isinstance(recipe.task, CausalLM):
                recipe.task.head.chunk = SMALL_CHUNK
            yield "activations were kept on the host"
        recipe.budget = min(recipe.budget, step_tokens)
        while recipe.budget > max(1, step_tokens // 32):
            recipe.budget //= 2
            self.uncovered["budget"] = f"for lack of memory, the twin's micro-batches held {recipe.budget:,} tokens"
            yield f"the budget was halved to {recipe.budget:,}"
        if narrows:
            widening.move_frozen_to_host(recipe.model)
            yield "frozen weights were kept on the host"
