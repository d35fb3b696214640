"""Reading, writing and multiplying tiles of contiguous matrices."""

import triton
import triton.language as tl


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


def rank_block(rank: int) -> int:
    """The tile size that holds a LoRA rank. Tensor cores take no less than 16."""
    return max(16, triton.next_power_of_2(rank))
