"""bitsandbytes' 4-bit matrices in one kernel, to the same bits. Its own takes three where the scales are quantised."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from sweeper.kernels.frozen import KEPT, Quantized, Weight

VALUES, WARPS = 4096, 4  # of one tile
CHECKED_TILES = 8  # share a checksum, and a program; with fewer, checking is bound by the latency of its loads
SPREAD, MIX = tl.constexpr(0x2545F491), tl.constexpr(0x1B873593)


@dataclass(frozen=True)
class Fused(Quantized):
    def dense(self) -> Tensor:
        state, inner = self.state, self.state.state2
        if self.packed.shape[0] == 1 or state.shape.numel() % state.blocksize:  # transposed, or with a ragged end
            return super().dense()
        blocks = state.shape.numel() // state.blocksize
        each = max(1, VALUES // state.blocksize)
        kept = getattr(state, KEPT, None)
        tiles = CHECKED_TILES if kept else 1
        programs = triton.cdiv(blocks, each * tiles)
        matrix = kept and kept.matrix
        is_new = matrix is None
        if matrix is None:
            matrix = torch.empty(state.shape, dtype=state.dtype, device=self.packed.device)
        if kept and is_new:
            kept.matrix = matrix
            kept.checksums = matrix.new_empty(programs, dtype=torch.int32)
        nested = (inner.code, inner.absmax, state.offset, inner.blocksize) if state.nested else (None, None, None, 1)
        packed = self.packed.data.view(torch.uint8)
        checked = (packed.flatten().view(torch.int32), kept.checksums) if kept else (None, None)
        _dequantise[(programs,)](
            packed, state.code, state.absmax, matrix, blocks, *checked, int(is_new), *nested,
            SIZE=state.blocksize, BLOCKS=each, TILES=tiles, num_warps=WARPS, enable_fp_fusion=False,
        )  # fmt: skip
        return matrix

    def for_backward(self) -> Weight:
        """A kept matrix has just been checked, in the forward pass."""
        kept = getattr(self.state, KEPT, None)
        return kept.matrix if kept and kept.matrix is not None else self


@triton.jit
def _scales(scales, blocks, count, inner_code, inner_scales, offset, INNER_SIZE: tl.constexpr):
    inside = blocks < count
    scale = tl.load(scales + blocks, inside, 0)
    if inner_code is not None:
        scale = tl.load(inner_code + scale.to(tl.int32)) * tl.load(inner_scales + blocks // INNER_SIZE, inside, 0.0)
        scale += tl.load(offset)
    return scale


@triton.jit
def _checksum(words, places):
    """The sum of a hash of each word and its place. The hash is one-to-one, so no change to one word goes unseen.

    Without the shifts, changes to the top bits of two words would cancel.
    """
    bits = words.to(tl.uint32, bitcast=True)
    factors = ((places * SPREAD) * (places + MIX) * 2 + 1).to(tl.uint32, bitcast=True)
    bits = (bits ^ (bits >> 16)) * factors
    return tl.sum(((bits ^ (bits >> 16)) * factors).to(tl.int32, bitcast=True))


@triton.jit(do_not_specialize=["count", "is_new"])
def _dequantise(
    packed, code, scales, matrix, count, words, checksums, is_new, inner_code, inner_scales, offset,
    INNER_SIZE: tl.constexpr, SIZE: tl.constexpr, BLOCKS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """With `checksums`, a part is written only if its source has changed, which reads a fifth of the bytes.

    `words` is `packed` as 32-bit numbers.
    """
    first = tl.program_id(0).to(tl.int64) * TILES * BLOCKS
    is_stale = is_new >= 0
    if checksums is not None:
        own_blocks = tl.arange(0, TILES * BLOCKS)
        own_scales = _scales(scales, first + own_blocks, count, inner_code, inner_scales, offset, INNER_SIZE)
        places = tl.arange(0, TILES * BLOCKS * SIZE // 8)
        start = first * (SIZE // 8)
        own_words = tl.load(words + start + places, start + places < count.to(tl.int64) * (SIZE // 8), 0)
        checksum = _checksum(own_words, places) + _checksum(own_scales.to(tl.float32), -1 - own_blocks)
        is_stale = (is_new > 0) | (checksum != tl.load(checksums + tl.program_id(0)))
        tl.debug_barrier()  # every warp has read the old checksum
        tl.store(checksums + tl.program_id(0), checksum)
    if is_stale:
        for tile in range(TILES):
            blocks = first + tile * BLOCKS + tl.arange(0, BLOCKS)[:, None]
            inside = blocks < count
            scale = _scales(scales, blocks, count, inner_code, inner_scales, offset, INNER_SIZE)
            pairs = tl.load(packed + blocks * (SIZE // 2) + tl.arange(0, SIZE // 2)[None, :], inside, 0).to(tl.int32)
            values = tl.interleave(tl.load(code + (pairs >> 4)) * scale, tl.load(code + (pairs & 15)) * scale)
            tl.store(matrix + blocks * SIZE + tl.arange(0, SIZE)[None, :], values, inside)
