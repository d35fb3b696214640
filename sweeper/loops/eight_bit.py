"""bitsandbytes' 8-bit optimizers, without a launch and a wait for each weight. The result is the same, bit for bit.

With hundreds of small adapters those are a fifth of a short step. Under fp16 the GPU has nothing else to do meanwhile,
since the loss scaler has just waited for it. So the optimizer's own `update_step` is called once for many weights,
on a flat copy of them and of their state.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import cache
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from sweeper.errors import warn
from sweeper.libraries import package_of

LIBRARY = "bitsandbytes.optim.optimizer"
BLOCK = 256  # elements that share a scale
MOST_JOINED = 2**23  # elements in one launch, which works on a copy of them
MOST_FORMS = 256  # of joined launches that are remembered; experts that miss a step bring ever new ones
PLAIN_TYPES = {Tensor, nn.Parameter}
JOINED_KEYS = ("state1", "state2", "absmax1", "absmax2")  # of a weight's state: a value for each element or block
KNOWN_KEYS = {*JOINED_KEYS, "step", "qmap1", "qmap2"}
DIFFERS = "bitsandbytes gave another result for joined weights, so each weight gets a launch of its own."


def can_join(optimizer: Any) -> bool:
    """Whether it is bitsandbytes', and needs no waits: on the default stream, only paged state does."""
    library: Any = sys.modules.get(LIBRARY)
    if not (hasattr(library, "sync_gpu") and isinstance(optimizer, library.Optimizer8bit)) or optimizer.is_paged:
        return False
    is_on_gpu = any(weight.is_cuda for group in optimizer.param_groups for weight in group["params"])
    return is_on_gpu and torch.cuda.current_stream() == torch.cuda.default_stream()


class _Update(NamedTuple):
    weight: Tensor
    gradient: Tensor
    state: dict[str, Any]
    group_index: int  # of the optimizer's group that has its settings
    weight_index: int  # in that group

    @property
    def written(self) -> list[Tensor]:
        return [self.weight, *(self.state[key] for key in JOINED_KEYS if key in self.state)]

    def copied(self) -> "_Update":
        return self._replace(weight=self.weight.detach().clone(), state=deepcopy(self.state))


class _FlatBuffer:
    """Holds several tensors end to end. Creating a view for each is slow, so `free` keeps the views."""

    def __init__(self, tensors: list[Tensor]) -> None:
        sizes = [each.numel() for each in tensors]
        self.whole = tensors[0].new_empty(sum(sizes))
        self.parts = [part.view_as(each) for part, each in zip(self.whole.split(sizes), tensors, strict=True)]
        self.free()

    def fill(self, tensors: list[Tensor]) -> Tensor:
        self.whole.untyped_storage().resize_(self.whole.nbytes)
        torch._foreach_copy_(self.parts, tensors)
        return self.whole

    def free(self) -> None:
        self.whole.untyped_storage().resize_(0)


class Joining:
    """Holds back the updates of one step, and makes those with the same settings in one launch."""

    def __init__(self) -> None:
        self.is_exact: bool | None = None  # whether joining changes no bit; None until the first launch has shown it
        self._waiting: dict[tuple[Any, ...], list[_Update]] = defaultdict(list)  # by their settings
        self._last: Tensor | None = None  # the weight that the optimizer's loop ends with
        self._buffers: dict[tuple[Any, ...], list[_FlatBuffer]] = {}  # by the form of a launch: one for each operand
        self._contents = cache(_contents)  # after a checkpoint is loaded, each weight has its own equal code books

    @contextmanager
    def during_step(self, optimizer: Any) -> Iterator[None]:
        """The block of one step of this optimizer.

        Another package's subclass is only spared the waits: it may read a weight after its update, as GaLore's does.
        """
        self._optimizer = optimizer
        self._update_step = optimizer.update_step
        with ExitStack() as stack:
            stack.callback(self._flush)
            stack.enter_context(patch.object(sys.modules[LIBRARY], "sync_gpu", lambda weight: None))
            is_stock = package_of(optimizer) == "bitsandbytes" and "update_step" not in vars(optimizer)
            if is_stock and self.is_exact is not False:
                stack.enter_context(patch.object(optimizer, "update_step", self._hold_back))
            yield

    def _hold_back(self, group: dict[str, Any], weight: Tensor, group_index: int, index: int) -> None:
        if self._last is None:
            weights = (each for group in self._optimizer.param_groups[::-1] for each in group["params"][::-1])
            self._last = next(each for each in weights if each.grad is not None)
        state = self._optimizer.state[weight]
        overrides = self._optimizer.mng
        has_own_settings = (group_index, index) in overrides.index2config or id(weight) in overrides.pid2config
        if has_own_settings or not _has_whole_blocks(weight, state):
            self._update_step(group, weight, group_index, index)
        else:
            code_books = self._contents(state["qmap1"], state.get("qmap2"))
            settings = group_index, state["step"], code_books, weight.dtype, weight.device
            self._waiting[settings].append(_Update(weight, weight.grad, state, group_index, index))  # type: ignore[arg-type]
        if weight is self._last:  # the weights must be complete before the step returns, since its hooks may read them
            self._flush()

    @torch.no_grad()
    def _flush(self) -> None:
        waiting = self._waiting
        self._waiting = defaultdict(list)
        self._last = None
        for updates in waiting.values():
            for launch in _in_launches(updates):
                self._launch_together(launch)

    def _launch_together(self, updates: list[_Update]) -> None:
        if len(updates) > 1 and self.is_exact is None:
            self.is_exact = self._computes_alike(updates[:2])
            if not self.is_exact:
                warn(DIFFERS)
        if len(updates) > 1 and self.is_exact:
            self._launch_joined(updates)
            return
        for update in updates:
            self._launch(update)

    def _launch(self, update: _Update) -> None:
        """Call the optimizer's own update, on a weight that may be a copy which it does not know."""
        optimizer = self._optimizer
        group = optimizer.param_groups[update.group_index]
        weight = update.weight.detach()
        weight.grad = update.gradient
        optimizer.state[weight] = update.state
        try:
            self._update_step(group, weight, update.group_index, update.weight_index)
        finally:
            del optimizer.state[weight]

    def _launch_joined(self, updates: list[_Update]) -> None:
        first = updates[0]
        keys = [key for key in JOINED_KEYS if key in first.state]
        operands = [[update.gradient for update in updates], [update.weight for update in updates]]
        operands += [[update.state[key] for update in updates] for key in keys]
        buffers = self._buffers_for(operands)
        gradient, weight, *values = map(_FlatBuffer.fill, buffers, operands)
        joined_state = first.state | dict(zip(keys, values, strict=True))
        self._launch(first._replace(weight=weight, gradient=gradient, state=joined_state))

        for buffer, tensors in zip(buffers[1:], operands[1:], strict=True):
            torch._foreach_copy_(tensors, buffer.parts)
        for buffer in buffers:
            buffer.free()
        for update in updates:
            update.state["step"] = joined_state["step"]

    def _buffers_for(self, operands: list[list[Tensor]]) -> list[_FlatBuffer]:
        weights = operands[1]
        form = weights[0].device, *[tensors[0].dtype for tensors in operands], *[weight.shape for weight in weights]
        if len(self._buffers) > MOST_FORMS:
            self._buffers.clear()
        if form not in self._buffers:
            self._buffers[form] = list(map(_FlatBuffer, operands))
        return self._buffers[form]

    def _computes_alike(self, updates: list[_Update]) -> bool:
        """Make these updates on copies, both singly and joined."""
        singly = [update.copied() for update in updates]
        for update in singly:
            self._launch(update)
        together = [update.copied() for update in updates]
        self._launch_joined(together)
        return torch.equal(_bytes_of(singly), _bytes_of(together))


def _has_whole_blocks(weight: Tensor, state: dict[str, Any]) -> bool:
    """Whether the weight has 8-bit state of its own shape, and no block would reach into the next weight."""
    if type(weight) not in PLAIN_TYPES or "absmax1" not in state or not KNOWN_KEYS.issuperset(state):
        return False
    values = state["state1"]
    size = weight.numel()
    has_same_layout = values.shape == weight.shape and values.is_contiguous() and weight.is_contiguous()
    return has_same_layout and size == BLOCK * state["absmax1"].numel() and size <= MOST_JOINED // 2


def _in_launches(updates: list[_Update]) -> Iterator[list[_Update]]:
    launch: list[_Update] = []
    elements = 0
    for update in updates:
        size = update.weight.numel()
        if elements + size > MOST_JOINED:
            yield launch
            launch = []
            elements = 0
        launch.append(update)
        elements += size
    yield launch


def _contents(*code_books: Tensor | None) -> bytes:
    return b"".join(each.cpu().numpy().tobytes() for each in code_books if each is not None)


def _bytes_of(updates: list[_Update]) -> Tensor:
    return torch.cat([tensor.flatten().view(torch.uint8) for update in updates for tensor in update.written])
