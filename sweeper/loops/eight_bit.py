"""bitsandbytes' 8-bit optimizers, without a launch and a wait for each weight. The result is the same, bit for bit.

With hundreds of small adapters those are a fifth of a short step. Under fp16 the GPU has nothing else to do meanwhile,
since the loss scaler has just waited for it.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
DIFFERS = "bitsandbytes gave another result for joined weights, so each weight gets a launch of its own."


def can_join(optimizer: Any) -> bool:
    """Whether it is bitsandbytes', and needs no waits: on the default stream, only paged state does."""
    library: Any = sys.modules.get(LIBRARY)
    if not (hasattr(library, "sync_gpu") and isinstance(optimizer, library.Optimizer8bit)) or optimizer.is_paged:
        return False
    is_on_gpu = any(weight.is_cuda for group in optimizer.param_groups for weight in group["params"])
    return is_on_gpu and torch.cuda.current_stream() == torch.cuda.default_stream()


class _Operands(NamedTuple):
    """The tensors of one update that are its weight's own. All but the gradient are written."""

    gradient: Tensor
    weight: Tensor
    state1: Tensor
    state2: Tensor
    absmax1: Tensor
    absmax2: Tensor

    @classmethod
    def of(cls, args: tuple[Any, ...]) -> "_Operands":
        """From the positional arguments of `optimizer_update_8bit_blockwise`."""
        return cls(*args[1:5], *args[14:16])

    def put_into(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Those arguments, with these tensors in place of theirs."""
        return args[0], *self[:4], *args[5:14], *self[4:], *args[16:]

    @property
    def are_whole_blocks(self) -> bool:
        if not PLAIN_TYPES.issuperset(map(type, self)):
            return False
        size = self.weight.numel()
        has_blocks = self.state1.shape == self.weight.shape and size == BLOCK * self.absmax1.numel()
        return has_blocks and size <= MOST_JOINED // 2


class _Update(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: _Operands


class _Joint:
    """One flat tensor with a part for each of several. Making the parts' views is slow, so they outlast its memory."""

    def __init__(self, tensors: tuple[Tensor, ...]) -> None:
        sizes = [each.numel() for each in tensors]
        self.whole = tensors[0].new_empty(sum(sizes))
        self.parts = [part.view_as(each) for part, each in zip(self.whole.split(sizes), tensors, strict=True)]
        self.free()

    def fill(self, tensors: tuple[Tensor, ...]) -> Tensor:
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
        self._joints: dict[tuple[Any, ...], list[_Joint]] = {}  # one for each operand, by the updates' forms

    @contextmanager
    def during_step(self, optimizer: Any) -> Iterator[None]:
        """The block of one step of this optimizer.

        Another package's subclass is only spared the waits: it may read a weight after its update, as GaLore's does.
        """
        library: Any = sys.modules[LIBRARY]
        self._optimizer = optimizer
        self._launch = library.F.optimizer_update_8bit_blockwise
        with ExitStack() as stack:
            stack.callback(self._flush)
            stack.enter_context(patch.object(library, "sync_gpu", self._after_weight))
            if package_of(optimizer) == "bitsandbytes" and self.is_exact is not False:
                stack.enter_context(patch.object(library.F, "optimizer_update_8bit_blockwise", self._hold_back))
            yield

    def _hold_back(self, *args: Any, **kwargs: Any) -> None:
        operands = _Operands.of(args)
        if not operands.are_whole_blocks:
            self._launch(*args, **kwargs)
            return
        if self._last is None:
            weights = (weight for group in self._optimizer.param_groups[::-1] for weight in group["params"][::-1])
            self._last = next(weight for weight in weights if weight.grad is not None)
        # A tensor among them is a table, whose hash is its identity.
        settings = args[0], *args[5:14], *args[16:], *kwargs.items(), operands.weight.dtype, operands.weight.device
        self._waiting[settings].append(_Update(args, kwargs, operands))

    def _after_weight(self, weight: Tensor) -> None:
        """The weights are complete before the step returns, since its hooks may read them."""
        if weight is self._last:
            self._flush()

    @torch.no_grad()
    def _flush(self) -> None:
        waiting = self._waiting
        self._waiting = defaultdict(list)
        self._last = None
        for updates in waiting.values():
            count = MOST_JOINED // max(each.operands.weight.numel() for each in updates)
            for start in range(0, len(updates), count):
                self._launch_together(updates[start : start + count])

    def _launch_together(self, updates: list[_Update]) -> None:
        if len(updates) > 1 and self.is_exact is None:
            self.is_exact = self._computes_alike(updates[:2])
            if not self.is_exact:
                warn(DIFFERS)
        if len(updates) > 1 and self.is_exact:
            self._launch_joined(updates)
            return
        for update in updates:
            self._launch(*update.args, **update.kwargs)

    def _launch_joined(self, updates: list[_Update]) -> None:
        columns = list(zip(*(each.operands for each in updates), strict=True))
        joints = self._joints_for(columns)
        joined = _Operands(*map(_Joint.fill, joints, columns))
        self._launch(*joined.put_into(updates[0].args), **updates[0].kwargs)
        for joint, tensors in zip(joints[1:], columns[1:], strict=True):
            torch._foreach_copy_(tensors, joint.parts)
        for joint in joints:
            joint.free()

    def _joints_for(self, columns: list[tuple[Tensor, ...]]) -> list[_Joint]:
        weights = columns[1]
        form = weights[0].device, *(column[0].dtype for column in columns), *(weight.shape for weight in weights)
        if len(self._joints) > MOST_FORMS:
            self._joints.clear()
        if form not in self._joints:
            self._joints[form] = list(map(_Joint, columns))
        return self._joints[form]

    def _computes_alike(self, updates: list[_Update]) -> bool:
        """Make these updates on copies, both singly and joined."""

        def copied() -> list[_Update]:
            return [each._replace(operands=_Operands(*map(Tensor.clone, each.operands))) for each in updates]

        singly = copied()
        for update in singly:
            self._launch(*update.operands.put_into(update.args), **update.kwargs)
        together = copied()
        self._launch_joined(together)
        return torch.equal(_bytes_of(singly), _bytes_of(together))


def _bytes_of(updates: list[_Update]) -> Tensor:
    return torch.cat([tensor.flatten().view(torch.uint8) for update in updates for tensor in update.operands])
