"""Random values that are the same on every device.

torch's generators are not: the CPU's differs from the GPU's, whose stream depends on the card. Hashing each
element's index needs only integer arithmetic, which is exact everywhere.
"""

import hashlib
import math

import torch

# SplitMix64's constants, as signed integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def block_size(device: torch.device) -> int:
    """How many elements to work on at once: enough to fill a GPU, or few enough to stay in a processor's cache."""
    return 2**24 if device.type == "cuda" else 2**17


def bits(key: str, start: int, count: int, device: torch.device) -> torch.Tensor:
    """Elements `start` to `start + count` of the endless int64 stream named `key`."""
    offset = int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], signed=True)
    state = torch.arange(start, start + count, device=device).mul_(_INCREMENT).add_(offset)
    for shift, multiplier in _ROUNDS:
        # The mask undoes the sign extension of `>>`.
        state.bitwise_xor_((state >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(multiplier)
    return state


def normal(key: str, shape: torch.Size, std: float, device: torch.device, start: int = 0) -> torch.Tensor:
    """Nearly normal values in bf16, so that a cast to any precision starts from the same weights."""
    values = torch.empty(shape.numel(), dtype=torch.bfloat16, device=device)
    for block in values.split(block_size(device)):
        # Each hash is four uniform 16-bit numbers. Their sum has a variance of 2**32 / 3.
        a, b, c, d = bits(key, start, len(block), device).view(torch.int16).view(-1, 4).int().unbind(1)
        block.copy_((a + b + c + d).float() * (std * math.sqrt(3) / 2**16))
        start += len(block)
    return values.view(shape)
