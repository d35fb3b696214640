"""The fused loss inside a model's own forward pass. Its logits are computed only if something reads them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.loss.loss_utils import ForCausalLMLoss

from sweeper.kernels import cross_entropy
from sweeper.kernels.host_values import on_host
from sweeper.kernels.varlen import to_device
from sweeper.models.pending import Pending
from sweeper.models.traversal import has_hooks, trainable_weights

FP16_SCALE = 128.0  # of the logits' gradient: small probabilities keep their bits, and the head's input cannot overflow
aten = torch.ops.aten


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
        source = _Source(self, hidden, head.weight, head.bias, dtype)
        return _Deferred.apply(source, hidden, head.weight, head.bias)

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
        self.values: Tensor | None = None

    def needs(self, weight: Tensor) -> bool:
        return weight is self.weight or weight is self.bias

    def fill(self) -> None:
        self.computed()

    def computed(self) -> Tensor:
        if self.values is None:
            self.owner.logits_are_read = True
            given = tree_map_only(Tensor, self._as_in_call, (self.hidden, self.weight, self.bias))
            with torch.autocast(self.hidden.device.type, enabled=False):
                self.values = F.linear(*given)
            self.end_waiting()
        return self.values

    def likeliest(self) -> Tensor:
        """Each position's token with the largest logit, for an accuracy. It holds a chunk of the logits at a time."""
        hidden, weight, bias = tree_map_only(Tensor, self._as_in_call, (self.hidden, self.weight, self.bias))
        with torch.autocast(hidden.device.type, enabled=False):
            chunks = [F.linear(rows, weight, bias).argmax(-1) for rows in hidden.flatten(0, -2).split(self.owner.chunk)]
        return torch.cat(chunks).view(hidden.shape[:-1])

    def _as_in_call(self, tensor: Tensor) -> Tensor:
        return self.earlier.get(tensor, tensor).detach().to(self.dtype)


class LazyLogits(Tensor):
    """A tensor whose values are computed when an operator first reads them.

    Casting and detaching it read nothing, and `argmax` keeps nothing.
    """

    source: _Source
    compute: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, source: _Source, dtype: torch.dtype, compute: Callable[[], Tensor]) -> "LazyLogits":
        shape = *source.hidden.shape[:-1], len(source.weight)
        lazy: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=source.hidden.device)
        lazy.source = source
        lazy.compute = compute
        return lazy

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0] if args else None
        if isinstance(first, cls) and first.source.values is None:
            if func in (aten.detach.default, aten.alias.default):
                return cls(first.source, first.dtype, first.compute)
            keeps_order = first.dtype in (first.source.dtype, torch.float32)
            if func is aten.argmax.default and args[1:] in [(-1,), (first.ndim - 1,)] and keeps_order and not kwargs:
                return first.source.likeliest()
            if func is aten._to_copy.default and kwargs.get("device", first.device) == first.device:
                dtype = kwargs.get("dtype") or first.dtype
                return cls(first.source, dtype, cache(lambda: first.compute().to(dtype, copy=True)))
        args, kwargs = tree_map_only(cls, lambda each: each.compute(), (args, kwargs))
        return func(*args, **kwargs)

    def data_ptr(self) -> int:
        return self.compute().data_ptr()

    def tolist(self) -> Any:
        return self.compute().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.compute().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.compute().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.compute().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.compute())


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: _Source, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return LazyLogits(source, source.dtype, source.computed)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        _, for_hidden, for_weight, for_bias = ctx.needs_input_grad
        rows = upstream.flatten(0, -2)
        to_hidden = upstream @ weight.to(upstream.dtype) if for_hidden else None
        to_weight = rows.T @ hidden.flatten(0, -2).to(upstream.dtype) if for_weight else None
        return None, to_hidden, to_weight, rows.sum(0) if for_bias else None
