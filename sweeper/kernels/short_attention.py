"""Our Triton attention, as a kernel that can be named without importing Triton."""

from torch import Tensor

from sweeper.errors import Unsupported
from sweeper.kernels.varlen import Call, triton_takes


def attend(call: Call, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Our own kernel, which is made for short sequences."""
    if call.window or call.dropout or call.cap or not call.causal:
        raise Unsupported("triton attention is causal, and has no window, dropout or soft cap; try attention=auto")
    if not triton_takes(key.shape[2], value.shape[2]):
        raise Unsupported("triton attention takes keys and values of size 64 or 128; try attention=auto")
    from sweeper.kernels.triton.attention import Fused

    return Fused.apply(call, query.contiguous(), key.contiguous(), value.contiguous())
