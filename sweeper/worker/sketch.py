"""Small summaries of large tensors: sketches, which preserve distances, and checksums."""

import hashlib
from collections.abc import Mapping

import torch
import torch.nn.functional as F

from sweeper.kernels import noise
from sweeper.records import BUCKETS, Vector

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def sketch(name: str, tensor: torch.Tensor) -> Vector:
    """A count sketch: flip signs at random and sum into buckets. Sketches are as far apart as their tensors."""
    values = tensor.detach().flatten()
    if len(values) <= BUCKETS:
        return values.double().cpu().numpy()
    folded = torch.zeros(BUCKETS, dtype=torch.float64, device=values.device)
    buckets = torch.arange(BUCKETS, device=values.device)
    start = 0
    for block in values.split(noise.block_size(values.device) // BUCKETS * BUCKETS):
        flip = noise.bits(f"signs/{name}", start, len(block), values.device) < 0
        rows = F.pad(torch.where(flip, -block, block), (0, -len(block) % BUCKETS)).view(-1, BUCKETS)
        # Each row is rotated at random, or a column of a tensor BUCKETS wide would fall in one bucket and cancel.
        turns = noise.bits(f"turns/{name}", start // BUCKETS, len(rows), values.device) % BUCKETS
        folded += rows.gather(1, (buckets + turns[:, None]) % BUCKETS).sum(dim=0, dtype=torch.float64)
        start += len(block)
    return folded.cpu().numpy()


def checksum(tensors: Mapping[str, torch.Tensor], device: torch.device) -> str:
    """A digest that changes with any one bit. Computed on the device: hashing 8 GB on the host takes ten seconds."""
    width = min(2**20, max(map(torch.numel, tensors.values()), default=0)) or 1
    digest, sums = hashlib.sha256(), []
    multipliers = noise.bits("checksum", 0, width, device) | 1
    for name, tensor in sorted(tensors.items()):
        raw = tensor.detach().to(device).contiguous().view(-1).view(INTEGERS[tensor.element_size()])
        sums += [(block * multipliers[: len(block)]).sum() for block in raw.split(width)]
        digest.update(name.encode())
    digest.update(torch.stack(sums).cpu().numpy().tobytes() if sums else b"")
    return digest.hexdigest()[:16]
