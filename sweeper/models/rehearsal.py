"""Compiling our Triton kernels for a model ahead of their first use, in threads, by launching them on a few zeros.

One after another they take a third of the first step, mostly in compilers that do not hold the interpreter.
Where a launch here differs from the real one, that is compiled as it comes.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sweeper.kernels.frozen import KEPT, Kept
from sweeper.kernels.triton import cross_entropy, dequantising, mlp, norm, rope
from sweeper.kernels.triton.dropout import HashedProjection
from sweeper.models import families, quantized
from sweeper.models.fused_layers import weight_and_numbers

THREADS = 6
ROWS = 16
Zeros = Callable[..., Tensor]


@contextmanager
def compiling(model: Any, layer: Any, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Compile the layer's kernels in threads, for this dtype and for fp32.

    The threads end with the block: no CUDA graph can be captured while they run.
    """
    launches: list[Callable[[Zeros], None]] = []
    if families.is_norm(first := getattr(layer, "input_layernorm", None) or layer):
        launches.append(partial(_norm, first, None))
    if families.is_llamas_layer(layer):
        launches += [partial(_norm, first, has_branch) for has_branch in (False, True)]
    if families.is_attention(attention := getattr(layer, "self_attn", layer)):
        heads = attention.config.num_attention_heads, attention.config.num_key_value_heads
        launches += [partial(_rope, attention, count) for count in heads]
    parts = families.gated_mlp(getattr(layer, "mlp", layer))
    if parts:
        adapters = getattr(parts.projections[-1], "lora_A", {})
        launches += [partial(_mlp, each.out_features, parts.is_gelu) for each in adapters.values()]
    launches += [partial(_dequantise, each, kept) for each in quantized.layers_of(layer)[:1] for kept in (False, True)]
    head = model.get_output_embeddings()
    if isinstance(head, nn.Linear):
        launches += [partial(_loss, head.out_features), partial(_metrics, head.out_features)]
    with ThreadPoolExecutor(THREADS) as pool:
        for each in dict.fromkeys([torch.float32, dtype]):
            for launch in launches:
                pool.submit(_rehearse, launch, each, device)  # an error would come again in the real launch
        yield


def _rehearse(launch: Callable[[Zeros], None], dtype: torch.dtype, device: torch.device) -> None:
    def zeros(*shape: int, like: Tensor | None = None) -> Tensor:
        is_frozen = like is not None and not like.requires_grad
        return torch.zeros(shape, dtype=dtype, device=device, requires_grad=not is_frozen)

    with torch.cuda.device(device), torch.autograd.set_multithreading_enabled(False):
        launch(zeros)


def _backward(*outputs: Tensor) -> None:
    torch.autograd.backward(outputs, [torch.zeros_like(output) for output in outputs])


def _norm(module: Any, has_branch: bool | None, zeros: Zeros) -> None:
    """None: a norm by itself, whose stream goes nowhere."""
    weight, numbers = weight_and_numbers(module)
    branch = zeros(ROWS, len(weight)) if has_branch else None
    outputs = norm.Fused.apply(zeros(ROWS, len(weight)), branch, zeros(len(weight), like=weight), numbers)
    if has_branch is not False:  # which has the backward kernel of True
        _backward(*outputs[has_branch is None :])


def _rope(attention: Any, heads: int, zeros: Zeros) -> None:
    size = attention.head_dim
    table = zeros(ROWS, size).detach()
    weight = zeros(size, like=attention.q_norm.weight) if hasattr(attention, "q_norm") else None
    _backward(rope.Fused.apply(zeros(ROWS, heads, size), table, table, weight, norm.Norm(1e-6)))


def _mlp(rank: int, gelu: bool, zeros: Zeros) -> None:
    if rank <= mlp.LARGEST_RANK:
        matrices: list[Any] = [zeros(ROWS, ROWS).detach(), None, zeros(rank, ROWS), zeros(ROWS, rank)]
        _backward(mlp.fused(zeros(ROWS, ROWS), HashedProjection(1.0, 0.0), *matrices * 3, gelu=gelu))


def _dequantise(layer: Any, is_kept: bool, zeros: Zeros) -> None:
    state = copy(layer.weight.quant_state)
    state.dtype, state.shape = zeros(1).dtype, torch.Size([1, state.blocksize])
    setattr(state, KEPT, Kept() if is_kept else None)
    dequantising.Fused(layer.weight, state).dense()


def _loss(vocabulary: int, zeros: Zeros) -> None:
    logits = zeros(2, vocabulary).clone()
    _backward(cross_entropy.per_token(logits, logits.new_zeros(2, dtype=torch.long)))


def _metrics(vocabulary: int, zeros: Zeros) -> None:
    logits = zeros(2, vocabulary).detach()
    cross_entropy.token_metrics(logits, logits.new_zeros(2, dtype=torch.long))
