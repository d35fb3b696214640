"""batching: how a micro-batch's examples are laid out in tensors."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sweeper.records.examples import Example

BOUNDS = "sweeper_bounds"  # the keyword under which a model passes `Bounds` down to its layers


@dataclass
class Bounds:
    """Where the sequences of a flattened batch begin and end. Nothing may cross from one to the next."""

    lengths: list[int]
    device: torch.device

    @cached_property
    def starts(self) -> list[int]:
        """With the end of the last."""
        return [0, *accumulate(self.lengths)]

    @cached_property
    def host_offsets(self) -> torch.Tensor:
        return torch.tensor(self.starts, dtype=torch.int32, device="cpu")

    @cached_property
    def offsets(self) -> torch.Tensor:
        return send(self.host_offsets.numpy(), self.device)


@dataclass
class Batch:
    inputs: dict[str, Any]  # for the model
    positions: torch.Tensor  # of the tokens that a labelled one follows, in the flattened batch
    targets: torch.Tensor


def pad(examples: list[Example], device: torch.device, masked: bool) -> Batch:
    """Padding follows the tokens, so a causal model needs no mask, with which attention costs four times as much.

    Padding is known by position, so the model needs no pad token, and EOS is never mistaken for one.
    """
    real = real_tokens(examples)
    ids, labelled = np.zeros(real.shape, dtype=np.int64), np.zeros_like(real)
    ids[real] = np.concatenate([example.ids for example in examples])
    labelled[real] = np.concatenate([example.labelled for example in examples])
    batch = _batch(ids, labelled, device)
    if masked:
        batch.inputs["attention_mask"] = send(real.astype(np.int64), device)
    return batch


def pack(examples: list[Example], device: torch.device) -> Batch:
    ids = np.concatenate([example.ids for example in examples])
    batch = _batch(ids[None], np.concatenate([example.labelled for example in examples])[None], device)
    batch.inputs["position_ids"] = send(np.concatenate([np.arange(len(example)) for example in examples])[None], device)
    return batch


def placeholder_mask(tokens: int, device: torch.device) -> torch.Tensor:
    """For attention that goes by bounds, and reads no mask. It takes one byte.

    transformers passes a 4-D mask on unread. Any other it would inspect, which waits for the GPU, or fill out.
    """
    return torch.ones((), dtype=torch.bool, device=device).expand(1, 1, tokens, tokens)


def real_tokens(examples: list[Example]) -> NDArray[np.bool_]:
    """Of a padded batch."""
    lengths = np.array([len(example) for example in examples])
    return np.arange(lengths.max()) < lengths[:, None]


def _batch(ids: NDArray[np.int64], labelled: NDArray[np.bool_], device: torch.device) -> Batch:
    positions = send(np.flatnonzero(labelled) - 1, device)
    return Batch({"input_ids": send(ids, device)}, positions, send(ids[labelled], device))


def send(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """A copy from pageable memory would wait for the GPU to finish all that is queued."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
