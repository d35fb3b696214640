"""bitsandbytes' 4-bit matrices in one kernel, to the same bits. Its own takes three where the scales are quantised."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from sweeper.kernels.frozen import Quantized

VALUES, WARPS = 4096, 4  # of one program


@dataclass(frozen=True)
class Fused(Quantized):
    def dense(self) -> Tensor:
        state, inner = self.state, self.state.state2
        if self.packed.shape[0] == 1 or state.shape.numel() % state.blocksize:  # transposed, or with a ragged end
            return super().dense()
        matrix = torch.empty(state.shape, dtype=state.dtype, device=self.packed.device)
        blocks = matrix.numel() // state.blocksize
        nested = (inner.code, inner.absmax, state.offset, inner.blocksize) if state.nested else (None, None, None, 1)
        each = max(1, VALUES // state.blocksize)
        _dequantise[(triton.cdiv(blocks, each),)](
            self.packed.data.view(torch.uint8), state.code, state.absmax, matrix, blocks, *nested,
            SIZE=state.blocksize, BLOCKS=each, num_warps=WARPS, enable_fp_fusion=False,
        )  # fmt: skip
        return matrix


@triton.jit(do_not_specialize=["count"])
def _dequantise(
    packed, code, scales, matrix, count, inner_code, inner_scales, offset,
    INNER_SIZE: tl.constexpr, SIZE: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    inside = blocks < count
    scale = tl.load(scales + blocks, inside, 0)
    if inner_code is not None:
        scale = tl.load(inner_code + scale.to(tl.int32)) * tl.load(inner_scales + blocks // INNER_SIZE, inside, 0.0)
        scale += tl.load(offset)
    pairs = tl.load(packed + blocks * (SIZE // 2) + tl.arange(0, SIZE // 2)[None, :], inside, 0).to(tl.int32)
    values = tl.interleave(tl.load(code + (pairs >> 4)) * scale, tl.load(code + (pairs & 15)) * scale)
    tl.store(matrix + blocks * SIZE + tl.arange(0, SIZE)[None, :], values, inside)
