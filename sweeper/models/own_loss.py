"""The fused loss inside a model's own forward pass. Its logits are computed only if something reads them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Self
from unittest.mock import patch
from weakref import WeakSet

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.loss.loss_utils import ForCausalLMLoss

from sweeper.kernels import cross_entropy
from sweeper.kernels.host_values import on_host
from sweeper.kernels.lazy import LazyTensor, aten
from sweeper.kernels.varlen import to_device
from sweeper.models.gaps import Gapped, whole_of
from sweeper.models.pending import Pending
from sweeper.models.traversal import has_hooks, trainable_weights

FP16_SCALE = 128.0  # of the logits' gradient: small probabilities keep their bits, and the head's input cannot overflow


class OwnLoss:
    def __init__(self, model: Any, per_token: cross_entropy.CrossEntropy, chunk: int) -> None:
        self.model = model
        self.per_token = per_token
        self.chunk = chunk
        self.has_fused = False
        self.logits_are_read = False  # then fusing the loss only adds work

    @contextmanager
    def fusing(self) -> Iterator[None]:
        """The block of a call that has labels."""
        model = self.model
        head = model.get_output_embeddings()
        is_stock = type(head) is nn.Linear and not has_hooks(head) and model.loss_function is ForCausalLMLoss
        if self.logits_are_read or not is_stock:
            yield
            return
        with (
            patch.dict(vars(model), _loss_function=partial(self._loss, head, head.forward)),
            patch.dict(vars(head), forward=partial(self._logits, head)),
        ):
            yield

    def _logits(self, head: nn.Linear, hidden: Tensor) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        hidden = hidden.clone()  # the script may write to the model's last hidden state before it reads the logits
        source = _Source(self, hidden, head.weight, head.bias, dtype)
        plain = hidden.present if isinstance(hidden, Gapped) else hidden  # which is filled before any gradient comes
        return _Deferred.apply(source, plain, head.weight, head.bias)

    def _loss(
        self,
        head: nn.Linear,
        forward: cross_entropy.Head,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """`ForCausalLMLoss`, which it calls if the model has changed the logits, as by a soft cap."""
        own = partial(ForCausalLMLoss, logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)
        if not isinstance(logits, LazyLogits) or logits.source.values is not None:
            return own()
        hidden = logits.source.hidden.flatten(0, -2)
        if shift_labels is None:
            shift_labels = F.pad(on_host(labels)[..., 1:], (0, 1), value=ignore_index)
        targets = on_host(shift_labels).flatten().numpy()
        if len(targets) != len(hidden):
            return own()
        positions = np.flatnonzero(targets != ignore_index)
        labelled = hidden[to_device(positions, hidden.device)]
        total = self._total(head, forward, labelled, to_device(targets[positions], hidden.device), logits.source.dtype)
        self.has_fused = True
        count = len(positions) if num_items_in_batch is None else num_items_in_batch
        return total / (count.to(total) if isinstance(count, Tensor) else count)

    def _total(
        self, head: nn.Linear, forward: cross_entropy.Head, hidden: Tensor, targets: Tensor, dtype: torch.dtype
    ) -> Tensor:
        weights = trainable_weights(head)
        in_fp16 = dtype is torch.float16
        if not len(targets):
            return forward(hidden).float().sum()
        if not torch.is_grad_enabled() or (in_fp16 and weights):  # which need the script's own loss scale
            return cross_entropy.chunked(forward, hidden, targets, self.chunk).sum()
        scale = torch.full((), FP16_SCALE, device=hidden.device) if in_fp16 else None
        return cross_entropy.fused(forward, hidden, targets, self.chunk, weights, self.per_token, scale)[0]


class _Source(Pending):
    """What the head was given."""

    def __init__(self, owner: OwnLoss, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.owner = owner
        self.hidden = hidden
        self.weight = weight
        self.bias = bias
        self.dtype = dtype
        self.shape = *hidden.shape[:-1], len(weight)
        self.device = hidden.device
        self.values: Tensor | None = None
        self._casts: WeakSet[Callable[[], Tensor]] = WeakSet()

    def needs(self, weight: Tensor) -> bool:
        return weight is self.weight or weight is self.bias

    def fill(self) -> None:
        self.computed()

    def computed(self) -> Tensor:
        if self.values is None:
            self.owner.logits_are_read = True
            hidden = self.hidden
            if isinstance(hidden, Gapped) and hidden.gaps.hold_real_values:
                hidden = hidden.present  # later calls have ordinary logits, which show whether the padding is read
            given = tree_map_only(Tensor, self._as_in_call, (whole_of(hidden), self.weight, self.bias))
            with torch.autocast(self.device.type, enabled=False):
                self.values = F.linear(*given)
            self.end_waiting()
            for make in list(self._casts):  # now, since whatever reads the values may also write to them
                make()
        return self.values

    def cast(self, original: Callable[[], Tensor], dtype: torch.dtype) -> Callable[[], Tensor]:
        """A function that returns a copy in `dtype` of the values that `original` returns."""
        make = cache(lambda: original().to(dtype, copy=True))
        self._casts.add(make)

        def compute() -> Tensor:
            self.computed()
            return make()

        return compute

    def likeliest(self) -> Tensor:
        """Each position's token with the largest logit, for an accuracy."""
        hidden = self.hidden
        weight, bias = tree_map_only(Tensor, lambda each: self.earlier.get(each, each), (self.weight, self.bias))
        find = partial(_likeliest, weight=weight, bias=bias, dtype=self.dtype, chunk=self.owner.chunk)
        if not isinstance(hidden, Gapped) or hidden.gaps.are_read or self.earlier:
            return find(whole_of(hidden))
        return hidden.gaps.mark(find(hidden.present), hidden.missing[..., 0], lambda: find(whole_of(hidden)))

    def _as_in_call(self, tensor: Tensor) -> Tensor:
        return self.earlier.get(tensor, tensor).detach().to(self.dtype)


@torch.no_grad()
def _likeliest(hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, chunk: int) -> Tensor:
    """It holds a chunk of the logits at a time."""
    hidden, weight, bias = tree_map_only(Tensor, lambda each: each.to(dtype), (hidden, weight, bias))
    with torch.autocast(hidden.device.type, enabled=False):
        chunks = [F.linear(rows, weight, bias).argmax(-1) for rows in hidden.flatten(0, -2).split(chunk)]
    return torch.cat(chunks).view(hidden.shape[:-1])


class LazyLogits(LazyTensor):
    """Casting and detaching these logits compute nothing, and `argmax` keeps nothing."""

    source: _Source

    @classmethod
    def of(cls, source: _Source, dtype: torch.dtype, compute: Callable[[], Tensor]) -> Self:
        logits = cls.like(torch.empty(source.shape, dtype=dtype, device="meta"), source.device, compute)
        logits.source = source
        return logits

    def shortcut(self, operator: Any, args: Any, kwargs: Any) -> Tensor | None:
        if self.source.values is not None:
            return None
        if operator in (aten.detach.default, aten.alias.default):
            return self.of(self.source, self.dtype, self.compute)
        keeps_order = self.dtype in (self.source.dtype, torch.float32)
        if operator is aten.argmax.default and args in [(-1,), (self.ndim - 1,)] and keeps_order and not kwargs:
            return self.source.likeliest()
        if operator is aten._to_copy.default and kwargs.get("device", self.device) == self.device:
            dtype = kwargs.get("dtype") or self.dtype
            return self.of(self.source, dtype, self.source.cast(self.compute, dtype))
        return None


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: _Source, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return LazyLogits.of(source, source.dtype, source.computed)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        _, for_hidden, for_weight, for_bias = ctx.needs_input_grad
        rows = upstream.flatten(0, -2)
        to_hidden = upstream @ weight.to(upstream.dtype) if for_hidden else None
        to_weight = rows.T @ hidden.flatten(0, -2).to(upstream.dtype) if for_weight else None
        return None, to_hidden, to_weight, rows.sum(0) if for_bias else None
