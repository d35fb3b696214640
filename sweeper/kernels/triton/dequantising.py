"""bitsandbytes' 4-bit matrices in one kernel, to the same bits. Its own takes three where the scales are quantised."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from sweeper.kernels.frozen import KEPT, Quantized, Weight

VALUES, WARPS = 4096, 4  # of one program
SPREAD, MIX = tl.constexpr(0x2545F491), tl.constexpr(0x1B873593)


@dataclass(frozen=True)
class Fused(Quantized):
    def dense(self) -> Tensor:
        state, inner = self.state, self.state.state2
        if self.packed.shape[0] == 1 or state.shape.numel() % state.blocksize:  # transposed, or with a ragged end
            return super().dense()
        blocks = state.shape.numel() // state.blocksize
        each = max(1, VALUES // state.blocksize)
        programs = triton.cdiv(blocks, each)
        kept = getattr(state, KEPT, None)
        matrix = kept and kept.matrix
        is_new = matrix is None
        if matrix is None:
            matrix = torch.empty(state.shape, dtype=state.dtype, device=self.packed.device)
        if kept and is_new:
            kept.matrix = matrix
            kept.checksums = matrix.new_empty(programs, dtype=torch.int32)
        nested = (inner.code, inner.absmax, state.offset, inner.blocksize) if state.nested else (None, None, None, 1)
        _dequantise[(programs,)](
            self.packed.data.view(torch.uint8), state.code, state.absmax, matrix, blocks, kept and kept.checksums,
            int(is_new), *nested, SIZE=state.blocksize, BLOCKS=each, num_warps=WARPS, enable_fp_fusion=False,
        )  # fmt: skip
        return matrix

    def for_backward(self) -> Weight:
        """A kept matrix has just been checked, in the forward pass."""
        kept = getattr(self.state, KEPT, None)
        return kept.matrix if kept and kept.matrix is not None else self


@triton.jit(do_not_specialize=["count", "is_new"])
def _dequantise(
    packed, code, scales, matrix, count, checksums, is_new, inner_code, inner_scales, offset,
    INNER_SIZE: tl.constexpr, SIZE: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """With `checksums`, a part is written only if its source has changed, which reads a fifth of the bytes."""
    own = tl.arange(0, BLOCKS)[:, None]
    columns = tl.arange(0, SIZE // 2)[None, :]
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + own
    inside = blocks < count
    scale = tl.load(scales + blocks, inside, 0)
    if inner_code is not None:
        scale = tl.load(inner_code + scale.to(tl.int32)) * tl.load(inner_scales + blocks // INNER_SIZE, inside, 0.0)
        scale += tl.load(offset)
    pairs = tl.load(packed + blocks * (SIZE // 2) + columns, inside, 0).to(tl.int32)
    is_stale = is_new >= 0
    if checksums is not None:
        places = own * SIZE + columns
        factors = (places * SPREAD) * (places + MIX) * 2 + 1  # odd, so that no change to one value goes unseen
        checksum = tl.sum(pairs * factors) + tl.sum(
            scale.to(tl.float32).to(tl.int32, bitcast=True) * (own * SPREAD * 2 + 1)
        )
        is_stale = (is_new > 0) | (checksum != tl.load(checksums + tl.program_id(0)))
        tl.debug_barrier()  # every warp has read the old checksum
        tl.store(checksums + tl.program_id(0), checksum)
    if is_stale:
        values = tl.interleave(tl.load(code + (pairs >> 4)) * scale, tl.load(code + (pairs & 15)) * scale)
        tl.store(matrix + blocks * SIZE + tl.arange(0, SIZE)[None, :], values, inside)
