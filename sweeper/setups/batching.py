"""batching: how a micro-batch's examples are laid out in tensors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sweeper.records.examples import Example


@dataclass
class Batch:
    inputs: dict[str, Any]  # for the model
    positions: torch.Tensor  # of the tokens that a labelled one follows, in the flattened batch
    targets: torch.Tensor

    @property
    def tokens(self) -> int:
        return self.inputs["input_ids"].numel()


def pad(examples: list[Example], device: torch.device) -> Batch:
    """Padding is known by position, so the model needs no pad token and EOS is never mistaken for one."""
    lengths = np.array([len(example) for example in examples])
    real = np.arange(lengths.max()) < lengths[:, None]
    ids, labelled = np.zeros(real.shape, dtype=np.int64), np.zeros_like(real)
    ids[real] = np.concatenate([example.ids for example in examples])
    labelled[real] = np.concatenate([example.labelled for example in examples])
    inputs = {"input_ids": send(ids, device)}
    if not real.all():
        inputs["attention_mask"] = send(real.astype(np.int64), device)
    return Batch(inputs, send(np.flatnonzero(labelled) - 1, device), send(ids[labelled], device))


def send(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """A copy from pageable memory would wait for the GPU to finish all that is queued."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
