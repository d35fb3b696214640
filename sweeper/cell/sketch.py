"""Small summaries of large tensors: sketches, which preserve distances, and checksums.

Both are sums over a tensor's elements. So each rank summarises its own shard of a DTensor, and the sum of those is the
whole tensor's summary. For a DTensor, every rank must make the call.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F

from sweeper.kernels import noise
from sweeper.kernels.shards import Shard
from sweeper.records import BUCKETS, Vector

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def sketch(name: str, tensor: torch.Tensor) -> Vector:
    """A count sketch: flip signs at random and sum into buckets. Sketches are as far apart as their tensors."""
    shard = Shard.of(tensor)
    values = shard.values.flatten()
    device = shard.device
    folded = torch.zeros(min(BUCKETS, shard.shape.numel()), dtype=torch.float64, device=device)
    if shard.shape.numel() <= BUCKETS:
        folded[shard.start :][: len(values)] = values
        return shard.summed(folded).cpu().numpy()
    buckets = torch.arange(BUCKETS, device=device)
    for start, block in _blocks(values, shard.start, noise.block_size(device) // BUCKETS * BUCKETS, device):
        flip = noise.bits(f"signs/{name}", start, len(block), device) < 0
        padding = start % BUCKETS, -(start + len(block)) % BUCKETS
        rows = F.pad(torch.where(flip, -block, block), padding).view(-1, BUCKETS)
        # Each row is rotated at random, or a column of a tensor BUCKETS wide would fall in one bucket and cancel.
        turns = noise.bits(f"turns/{name}", start // BUCKETS, len(rows), device) % BUCKETS
        folded += rows.gather(1, (buckets + turns[:, None]) % BUCKETS).sum(dim=0, dtype=torch.float64)
    return shard.summed(folded).cpu().numpy()


def checksum(tensors: Mapping[str, torch.Tensor], device: torch.device) -> str:
    """A digest that changes with any one bit. Computed on the device: hashing 8 GB on the host takes ten seconds."""
    width = min(2**20, max(map(torch.numel, tensors.values()), default=0)) or 1
    digest = hashlib.sha256()
    sums = []
    multipliers = noise.bits("checksum", 0, width, device) | 1
    for name, tensor in sorted(tensors.items()):
        shard = Shard.of(tensor)
        raw = shard.values.to(device).contiguous().flatten().view(INTEGERS[shard.values.element_size()])
        by_block = torch.zeros(math.ceil(shard.shape.numel() / width) or 1, dtype=torch.int64, device=device)
        for start, block in _blocks(raw, shard.start, width, device):
            by_block[start // width] = (block * multipliers[start % width :][: len(block)]).sum()
        sums.append(shard.summed(by_block))
        digest.update(name.encode())
    digest.update(torch.cat(sums).cpu().numpy().tobytes() if sums else b"")
    return digest.hexdigest()[:16]


def _blocks(values: torch.Tensor, start: int, size: int, device: torch.device) -> Iterator[tuple[int, torch.Tensor]]:
    """A shard's values, cut where the whole tensor's blocks end, each part with its first element's index."""
    while len(values):
        block, values = values.tensor_split([size - start % size])
        yield start, block.to(device)
        start += len(block)
