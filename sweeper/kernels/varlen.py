"""Attention within each sequence of a flattened batch. Its tensors are (tokens, heads, head size)."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib import import_module
from itertools import accumulate, dropwhile
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.backends import cuda

from sweeper.errors import Unsupported
from sweeper.kernels import CUDNN_SHORTEST as CUDNN_SHORTEST
from sweeper.kernels.gathering import gathered

BOUNDS = "sweeper_bounds"  # the keyword under which a model passes `Bounds` down to its layers
aten = torch.ops.aten

CAUSAL_MASK = 2  # the memory-efficient kernel's number for one that aligns the last query with the last key


@dataclass
class Bounds:
    """Where each sequence begins and ends. No attention or state may cross from one to the next.

    With `paths`, a sequence is only the end of an example, and attends to that whole example.
    """

    lengths: list[int]
    device: torch.device
    paths: list[NDArray[np.int64]] | None = None  # for each sequence: where its example's tokens are in the row

    @cached_property
    def keys(self) -> "Keys | None":
        if self.paths is None:
            return None
        return Keys(Bounds(list(map(len, self.paths)), self.device), to_device(np.concatenate(self.paths), self.device))

    @cached_property
    def starts(self) -> list[int]:
        """The start of each sequence, followed by the end of the last."""
        return [0, *accumulate(self.lengths)]

    @cached_property
    def host_offsets(self) -> torch.Tensor:
        return torch.tensor(self.starts, dtype=torch.int32, device="cpu")

    @cached_property
    def offsets(self) -> torch.Tensor:
        """`starts` on the device: what other libraries call cu_seqlens."""
        return to_device(self.host_offsets.numpy(), self.device)

    @cached_property
    def longest(self) -> int:
        return max(self.lengths)

    @cached_property
    def by_token(self) -> tuple[Tensor, Tensor]:
        """Where each token's sequence starts, and where it ends."""
        starts = self.host_offsets.numpy()
        firsts, ends = to_device(np.repeat([starts[:-1], starts[1:]], self.lengths, axis=1), self.device)
        return firsts, ends

    @cached_property
    def short(self) -> "Bounds":
        """The sequences from the first that is too short for cuDNN. A micro-batch is sorted longest first."""
        return Bounds(list(dropwhile(lambda length: length >= CUDNN_SHORTEST, self.lengths)), self.device)


@dataclass
class Keys:
    """The keys and values that each sequence attends to, where sequences share prefixes."""

    bounds: Bounds  # of the gathered keys
    index: Tensor  # that gathers them from the row


class DeviceBounds(Bounds):
    """Bounds that only the device knows, as in a CUDA graph. No sequence exceeds `longest`, and some may be empty."""

    def __init__(self, offsets: Tensor, longest: int, tokens: int, keys: Keys | None = None) -> None:
        self.offsets = offsets
        self.longest = longest
        self.tokens = tokens
        self.device = offsets.device
        self.keys = keys

    @cached_property
    def by_token(self) -> tuple[Tensor, Tensor]:
        tokens = torch.arange(self.tokens, dtype=self.offsets.dtype, device=self.device)
        following = torch.searchsorted(self.offsets, tokens, right=True)
        return self.offsets[following - 1], self.offsets[following]

    @property
    def lengths(self) -> list[int]:  # type: ignore[override]
        raise Unsupported("the model reads its examples' lengths on the host, and a graph would keep the first batch's")


def placeholder_mask(tokens: int, device: torch.device) -> Tensor:
    """A 4-D mask of one byte, for attention that goes by bounds and reads no mask.

    transformers passes a 4-D mask on unread. Any other it would inspect, which synchronises with the GPU, or expand.
    """
    return torch.ones((), dtype=torch.bool, device=device).expand(1, 1, tokens, tokens)


def to_device(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy asynchronously through pinned memory; a pageable copy would synchronise with the GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@dataclass
class Call:
    """The arguments of an attention call, other than its tensors."""

    bounds: Bounds
    scale: float
    window: int | None  # counts the token itself
    cap: float | None
    dropout: float
    causal: bool = True  # otherwise a token sees both ways, and a window reaches as far in each

    @property
    def reach(self) -> tuple[int, int]:
        """How many tokens it sees to its left and to its right. -1 is all."""
        if not self.window:
            return -1, -1
        return self.window - 1, 0 if self.causal else self.window - 1


def plain(call: Call, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The reference implementation: sdpa on one sequence at a time."""
    groups = query.shape[1] // key.shape[1]  # torch's fused fp32 kernel takes no grouped heads
    key_lengths = _of_keys(call.bounds).lengths
    keys, values = (part.repeat_interleave(groups, dim=1).split(key_lengths) for part in (key, value))
    sequences = zip(query.split(call.bounds.lengths), keys, values, strict=True)
    return torch.cat([tokens_first(_plain_sequence(call, *map(heads_first, sequence))) for sequence in sequences])


def flash_takes(key_size: int, value_size: int) -> bool:
    """Whether flash attention takes heads of these sizes, on any GPU that has it."""
    return key_size == value_size <= 256 and not key_size % 8


def flash(call: Call, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    require("flash", call, query, key, value)
    # The operator behind torch.nn.attention.varlen, which in torch 2.11 takes no dropout.
    window = dict(zip(("window_size_left", "window_size_right"), call.reach, strict=True)) if call.window else {}
    arguments = *extent(call.bounds), call.dropout, call.causal, False
    return aten._flash_attention_forward(query, key, value, *arguments, scale=call.scale, **window)[0]


def efficient_takes(call: Call, query: Tensor, key: Tensor, value: Tensor) -> bool:
    return not (call.cap or call.dropout or key.shape[2] % 8 or value.shape[2] % 8)


def efficient(call: Call, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """torch's memory-efficient kernel, which takes fp32 and, unlike `plain`, needs no lengths on the host."""
    if call.cap:
        raise Unsupported("memory-efficient attention has no soft cap on its scores")
    if call.window and not call.causal:
        return _masked(call, query, key, value)
    if call.window and call.bounds.keys:
        return _efficient_on_whole_examples(call, query, key, value)
    return _Efficient.apply(call, query, key, value)[0]


def _masked(call: Call, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """A window to both sides, which that kernel takes only as a mask of the whole row."""
    assert call.window
    starts, ends = call.bounds.by_token
    tokens = torch.arange(len(query), device=query.device)
    seen = (tokens >= starts[:, None]) & (tokens < ends[:, None]) & ((tokens - tokens[:, None]).abs() < call.window)
    groups = query.shape[1] // key.shape[1]
    key, value = (heads_first(part.repeat_interleave(groups, 1)) for part in (key, value))
    return tokens_first(
        F.scaled_dot_product_attention(heads_first(query), key, value, seen, call.dropout, scale=call.scale)
    )


def _efficient_on_whole_examples(call: Call, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The kernel misplaces a window if there are more keys than queries. So it gets the shared queries too."""
    offsets = call.bounds.offsets
    keys = call.bounds.keys
    assert keys
    whole = efficient(replace(call, bounds=keys.bounds), gathered(query, keys.index), key, value)
    tokens = torch.arange(len(query), dtype=offsets.dtype, device=offsets.device)
    following = torch.searchsorted(offsets, tokens, right=True)
    return gathered(whole, keys.bounds.offsets[following] - offsets[following] + tokens)


class _Efficient(torch.autograd.Function):
    """torch's own derivative of this operator forgets the window, and would keep the keys of each query head."""

    @staticmethod
    def forward(ctx: Any, call: Call, *qkv: Tensor) -> Tensor:
        ctx.call = call
        ctx.options = {"scale": call.scale, "window_size": call.window}
        arguments = *_ungrouped(*qkv), None, *extent(call.bounds), call.dropout, CAUSAL_MASK * call.causal, True
        output, *state, _, _ = aten._efficient_attention_forward(*arguments, **ctx.options)
        ctx.save_for_backward(*qkv, output, *state)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums, seed, offset = ctx.saved_tensors
        state = log_sums, ctx.call.dropout, seed, offset
        arguments = (
            upstream.contiguous(),
            *_ungrouped(query, key, value),
            None,
            output,
            *extent(ctx.call.bounds),
            *state,
            CAUSAL_MASK * ctx.call.causal,
            False,
        )
        to_query, *to_repeated = aten._efficient_attention_backward(*arguments, **ctx.options)[:3]
        to_key, to_value = (each[0].unflatten(1, (key.shape[1], -1)).sum(2) for each in to_repeated)
        return None, to_query[0], to_key, to_value


def _ungrouped(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """A batch of one row, with a key and a value head for each query head."""
    groups = query.shape[1] // key.shape[1]
    return [query[None], key.repeat_interleave(groups, 1)[None], value.repeat_interleave(groups, 1)[None]]


def flash_package(package: str, call: Call, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    options = {"window_size": call.reach, "softcap": call.cap or 0.0}
    options |= {"dropout_p": call.dropout} if call.dropout else {}
    attend = import_module(package).flash_attn_varlen_func
    output = attend(query, key, value, *extent(call.bounds), softmax_scale=call.scale, causal=call.causal, **options)
    return output[0] if isinstance(output, tuple) else output


def triton_takes(key_size: int, value_size: int) -> bool:
    return key_size == value_size in (64, 128)


def require(kernel: str, call: Call, *qkv: Tensor) -> None:
    """Refuse what torch's sdpa would not give this kernel. The private operators skip those checks."""
    if call.cap:
        raise Unsupported(f"{kernel} attention has no soft cap on its scores; try batching=padded attention=eager")
    device = qkv[0].device
    dtype = qkv[0].dtype
    shapes = tuple(tensor.shape[1:] for tensor in qkv)
    deterministic = torch.are_deterministic_algorithms_enabled()
    if not _can_use(kernel, device, dtype, shapes, call.dropout, deterministic):
        heads = f"{dtype} keys of size {shapes[1][1]} and values of size {shapes[2][1]}"
        where = torch.cuda.get_device_name(device) + ", under deterministic algorithms" * deterministic
        raise Unsupported(f"torch has no {kernel} attention for {heads} on {where}; try attention=sdpa")


@cache
def _can_use(
    kernel: str, device: torch.device, dtype: torch.dtype, shapes: tuple[torch.Size, ...], dropout: float, _: bool
) -> bool:
    """torch's answer for training with these heads. The last argument is determinism, on which it depends too."""
    with torch.inference_mode(False), torch.enable_grad():  # some head sizes lack only the backward pass
        query, key, value = (
            torch.empty(1, heads, 256, size, dtype=dtype, device=device, requires_grad=True) for heads, size in shapes
        )
        params = cuda.SDPAParams(query, key, value, None, dropout, True, query.shape[1] != key.shape[1])
        if kernel == "cudnn":
            return cuda.can_use_cudnn_attention(params)
        return flash_takes(key.shape[3], value.shape[3]) and cuda.can_use_flash_attention(params)


def _plain_sequence(call: Call, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    length = key.shape[2]
    earlier = length - query.shape[2]  # keys of a shared prefix
    if not (call.cap or earlier) and length <= (call.window or length):
        return F.scaled_dot_product_attention(
            query, key, value, None, call.dropout, is_causal=call.causal, scale=call.scale
        )
    seen = query.new_ones((query.shape[2], length), dtype=torch.bool)
    width = call.window or length
    seen = seen.tril(earlier if call.causal else width - 1).triu(earlier + 1 - width)
    if not call.cap:
        return F.scaled_dot_product_attention(query, key, value, seen, call.dropout, scale=call.scale)
    scores = torch.tanh(query @ key.mT * (call.scale / call.cap)) * call.cap
    return F.dropout(scores.masked_fill(~seen, -torch.inf).softmax(-1), call.dropout) @ value


def extent(bounds: Bounds) -> tuple[Tensor, Tensor, int, int]:
    keys = _of_keys(bounds)
    return bounds.offsets, keys.offsets, bounds.longest, keys.longest


def _of_keys(bounds: Bounds) -> Bounds:
    return bounds.keys.bounds if bounds.keys else bounds


def heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)[None]


def tokens_first(tensor: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1)
