"""Keeping an optimizer's state in host memory, and stepping it on the GPU a bucket of weights at a time.

While one bucket is updated, the next arrives and the last leaves. The optimizer's own code computes every update.
"""

from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sweeper.errors import Unsupported
from sweeper.kernels.host import Copier, pinned, pinned_bytes

BUCKET_ELEMENTS = 2**24  # of the weights in a bucket, unless one has more
SMALLEST_ELEMENTS = 4096  # smaller tensors of the state, such as counters and code books, stay where they are
# Each of their weights has its own state and count of steps, and is skipped while it has no gradient.
BY_WEIGHT = {
    "torch": {"Adadelta", "Adafactor", "Adam", "AdamW", "Adamax", "Muon", "NAdam", "RAdam", "RMSprop", "SGD"},
    "bitsandbytes": {"Adam8bit", "AdamW", "AdamW8bit", "Lion", "Lion8bit"},
}


def steps_weights_apart(optimizer: Any) -> bool:
    """Whether it is known to update each weight from that weight's own gradient and state alone."""
    kind = type(optimizer)
    return kind.__name__ in BY_WEIGHT.get(kind.__module__.partition(".")[0], ())


def require_offloadable(optimizer: Any) -> None:
    replaced = vars(optimizer).get("step")
    if getattr(optimizer, "is_paged", False):
        raise Unsupported("a paged optimizer moves its state by itself; try offload=activations")
    if not steps_weights_apart(optimizer):
        raise Unsupported(f"{type(optimizer).__name__} is not known to update each weight apart from the others")
    if replaced and not hasattr(replaced, "_wrapped_by_lr_sched"):
        raise Unsupported("the optimizer's `step` has been replaced")


def offloaded(optimizer: Any) -> "OffloadedOptimizer":
    """Keep this optimizer's state on the host from now on."""
    found = vars(optimizer).get("offloaded") or OffloadedOptimizer(optimizer)
    found.wanted = True
    return found


class OffloadedOptimizer:
    """Takes over an optimizer's `step`, and its loading and saving, until a step finds it no longer `wanted`."""

    def __init__(self, optimizer: Any) -> None:
        require_offloadable(optimizer)
        self.optimizer = optimizer
        self.schedulers_step = vars(optimizer).get("step")
        self.device = next(self._weights()).device
        self.arriving, self.leaving = Copier(self.device), Copier(self.device)
        self.wanted = True  # a second `train()` may want it again, and the state need not move for that
        self.homes: dict[Tensor, dict[str, Tensor]] = {}  # by weight: the pinned tensors of its state
        self.loaded: list[dict[str, Tensor]] = []  # by weight: the same of a checkpoint, while that is loaded
        step: Any = Optimizer.profile_hook_step(self._step)  # which calls the step's hooks, once
        step._wrapped_by_lr_sched = True
        optimizer.step = MethodType(step, optimizer)
        optimizer.offloaded = self
        self.hooks = [
            optimizer.register_state_dict_pre_hook(lambda _: torch.get_device_module(self.device).synchronize()),
            optimizer.register_load_state_dict_pre_hook(self._before_loading),
            optimizer.register_load_state_dict_post_hook(self._after_loading),
        ]

    @property
    def host_bytes(self) -> int:
        return sum(pinned_bytes(home) for homes in self.homes.values() for home in homes.values())

    def _restore(self) -> None:
        """Bring the state back to the device, and give the optimizer its own step again."""
        torch.get_device_module(self.device).synchronize()
        for weight in self._weights():
            self.optimizer.state.get(weight, {}).update({key: x.to(self.device) for key, x in self._large(weight)})
        for hook in self.hooks:
            hook.remove()
        del self.optimizer.step, self.optimizer.offloaded
        if self.schedulers_step:
            self.optimizer.step = self.schedulers_step

    @torch.no_grad()
    def _step(self, optimizer: Any, closure: Any = None) -> Any:
        optimizer._opt_called = True  # for a scheduler, which warns otherwise
        if not self.wanted:
            self._restore()
            return self._own_step(closure)
        with torch.enable_grad():
            loss = closure() if closure else None
        gradients = {weight: weight.grad for weight in self._weights() if weight.grad is not None}
        buckets = _in_buckets(list(gradients))
        try:
            for weight in gradients:
                weight.grad = None
            self.arriving.stream.wait_stream(self.leaving.stream)
            self._fetch(buckets[0])
            for bucket, following in zip(buckets, [*buckets[1:], []], strict=True):
                self._fetch(following)  # which first waits for this bucket
                for weight in bucket:
                    weight.grad = gradients[weight]
                self._own_step()
                for weight in bucket:
                    weight.grad = None
                self._send(bucket)
            self.leaving.release()  # the last bucket leaves during the next forward pass
        finally:
            for weight, gradient in gradients.items():
                weight.grad = gradient
        return loss

    def _own_step(self, closure: Any = None) -> Any:
        return type(self.optimizer).step.__wrapped__(self.optimizer, closure)  # without its hooks

    def _fetch(self, bucket: list[Tensor]) -> None:
        pairs = []
        for weight in bucket:
            for key, value in self._large(weight):
                if value.device != self.device or value is self.homes.get(weight, {}).get(key):
                    self.optimizer.state[weight][key] = fetched = torch.empty_like(value, device=self.device)
                    pairs.append((fetched, value))
        self.arriving.start(pairs)

    def _send(self, bucket: list[Tensor]) -> None:
        pairs = []
        for weight in bucket:
            homes = self.homes.setdefault(weight, {})
            for key, value in self._large(weight):
                if key not in homes or (homes[key].dtype, homes[key].stride()) != (value.dtype, value.stride()):
                    flat = pinned([value.numel()], value.dtype, self.device)
                    homes[key] = flat.as_strided(value.shape, value.stride())
                self.optimizer.state[weight][key] = homes[key]
                pairs.append((homes[key], value))
        self.leaving.start(pairs)

    def _before_loading(self, _: Any, saved: dict[str, Any]) -> dict[str, Any]:
        """Hold the large tensors back, since torch would move all of them to the device at once."""
        states = {index: dict(state) for index, state in saved["state"].items()}
        in_order = (states.get(index, {}) for group in saved["param_groups"] for index in group["params"])
        self.loaded = [{key: state.pop(key) for key in list(state) if _is_large(state[key])} for state in in_order]
        return saved | {"state": states}

    def _after_loading(self, optimizer: Any) -> None:
        for weight, state in zip(self._weights(), self.loaded, strict=True):
            for key, value in state.items():
                optimizer.state[weight][key] = value.to("cpu", weight.dtype, copy=True)
        self.loaded = []

    def _weights(self) -> Iterator[Tensor]:
        return (weight for group in self.optimizer.param_groups for weight in group["params"])

    def _large(self, weight: Tensor) -> list[tuple[str, Tensor]]:
        return [(key, value) for key, value in self.optimizer.state.get(weight, {}).items() if _is_large(value)]


def _is_large(value: object) -> bool:
    return isinstance(value, Tensor) and value.numel() >= SMALLEST_ELEMENTS


def _in_buckets(weights: list[Tensor]) -> list[list[Tensor]]:
    buckets = [list[Tensor]()]
    elements = 0
    for weight in weights:
        if elements and elements + weight.numel() > BUCKET_ELEMENTS:
            buckets.append([])
            elements = 0
        buckets[-1].append(weight)
        elements += weight.numel()
    return buckets
