"""Reading, writing and multiplying tiles of contiguous matrices."""

import torch
import triton
import triton.language as tl

from sweeper.kernels import card


@triton.jit
def load(matrix, rows, columns, height, width):
    """A tile, with zeros outside the matrix."""
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    return tl.load(matrix + rows.to(tl.int64)[:, None] * width + columns[None, :], inside, 0.0)


@triton.jit
def store(matrix, rows, columns, height, width, tile):
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    tl.store(matrix + rows.to(tl.int64)[:, None] * width + columns[None, :], tile, inside)


@triton.jit
def dot(left, right, total):
    """`total + left @ right`. fp32 is not rounded to TF32."""
    return tl.dot(left, right, total, input_precision="ieee")


def lacks_tensor_cores(x: torch.Tensor) -> bool:
    """Whether `dot` multiplies such tiles one number at a time. Triton uses no tensor cores before Ampere."""
    return x.dtype is torch.float32 or card.is_before_ampere(x.device)


def rank_block(rank: int) -> int:
    """The tile size that holds a LoRA rank. Tensor cores take no less than 16."""
    return max(16, triton.next_power_of_2(rank))
