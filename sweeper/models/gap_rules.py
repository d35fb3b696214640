"""Which values of an operation's result depend on the values that are missing in its operands.

Each operation here has a finite result and gradient wherever its operands are finite. So once a zero has masked a
missing value, it adds exactly nothing to any gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor


@dataclass
class Operation:
    """A call of one of torch's functions, on plain tensors."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    masks: list[Tensor | None]  # for each argument that has gaps: where, in its own shape
    result: Tensor

    @property
    def only_mask(self) -> Tensor | None:
        """The first argument's, if no other has gaps."""
        return self.masks[0] if all(mask is None for mask in self.masks[1:]) else None

    @property
    def mixes_positions(self) -> bool:
        """Whether a real value of one argument may meet a gap of another."""
        first, *others = (compact(mask).to(self.result.device) for mask in self.masks if mask is not None)
        return not all(torch.equal(first, other) for other in others)

    def constant(self, index: int) -> Tensor | None:
        """That argument, if it is a tensor without gaps and without a gradient."""
        if index >= len(self.args) or self.masks[index] is not None:
            return None
        value = self.args[index]
        return value if isinstance(value, Tensor) and not value.requires_grad else None


# Returns a mask that broadcasts to the result, or None if nothing is certain.
Rule = Callable[[Operation], Tensor | None]


def compact(mask: Tensor) -> Tensor:
    """The mask without its repetitions. Those of logits would take a byte for each."""
    return mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]


def _cast(operation: Operation) -> Tensor | None:
    return operation.masks[0]


def _pointwise(operation: Operation) -> Tensor:
    masks = [compact(mask).to(operation.result.device) for mask in operation.masks if mask is not None]
    return reduce(torch.logical_or, masks)


def _quotient(operation: Operation) -> Tensor | None:
    return operation.only_mask


def _power(operation: Operation) -> Tensor | None:
    is_square = len(operation.args) == 2 and type(operation.args[1]) in (int, float) and operation.args[1] == 2
    return _if_finite(operation) if is_square else None


def _if_finite(operation: Operation) -> Tensor | None:
    return operation.only_mask if operation.result.isfinite().all() else None


def _product(operation: Operation) -> Tensor:
    missing = _pointwise(operation)
    for factor in (operation.constant(0), operation.constant(1)):
        if factor is not None:
            missing = missing & (compact(factor) != 0).to(missing.device)
    return missing


def _masked_fill(operation: Operation) -> Tensor | None:
    missing = operation.only_mask
    is_filled = operation.constant(1)
    return None if missing is None or is_filled is None else compact(missing) & ~compact(is_filled)


def _where(operation: Operation) -> Tensor | None:
    """`torch.where` takes the condition first, and the method takes it second."""
    place = 0 if operation.function is torch.where else 1
    condition = operation.constant(place)
    if condition is None:
        return None
    is_first = compact(condition).bool()
    branches = zip(operation.masks[:place] + operation.masks[place + 1 :], (is_first, ~is_first), strict=False)
    return reduce(torch.logical_or, [compact(mask) & is_taken for mask, is_taken in branches if mask is not None])


def _moved(operation: Operation) -> Tensor | None:
    """The operation only picks values or reorders them, and so does the same to their mask."""
    missing = operation.only_mask
    return None if missing is None else operation.function(missing, *operation.args[1:], **operation.kwargs)


def _reshaped(operation: Operation) -> Tensor | None:
    missing = operation.only_mask
    result = operation.result
    if missing is None or result.dtype is not operation.args[0].dtype:
        return None
    if _is_uniform(missing, -1) and result.shape[-1:] == missing.shape[-1:]:
        return missing[..., :1].reshape(*result.shape[:-1], 1)
    return missing.reshape(result.shape)


def _along(operation: Operation, dim: object) -> Tensor | None:
    """The operation mixes values only along this dimension, which has to be missing as a whole or not at all."""
    missing = operation.only_mask
    if missing is None or not isinstance(dim, int) or not _is_uniform(missing, dim):
        return None
    lines = missing.narrow(dim, 0, 1)
    return lines if operation.result.ndim == missing.ndim else lines.squeeze(dim)


def _along_dim(operation: Operation) -> Tensor | None:
    return _along(operation, operation.kwargs.get("dim", operation.args[1] if len(operation.args) > 1 else None))


def _linear(operation: Operation) -> Tensor | None:
    has_matrix = len(operation.args) > 1 and operation.args[1].ndim == 2
    return _along(operation, -1) if has_matrix else None


def _layer_norm(operation: Operation) -> Tensor | None:
    return _along(operation, -1) if len(operation.args) > 1 and len(operation.args[1]) == 1 else None


def _loss_of_classes(operation: Operation) -> Tensor | None:
    """`F.cross_entropy` and `F.nll_loss` pass on all but their first two arguments by name."""
    missing = operation.only_mask
    targets = operation.constant(1)
    if missing is None or targets is None or missing.ndim != targets.ndim + 1 or missing.ndim < 2:
        return None
    if not _is_uniform(missing, 1) or "ignore_index" not in operation.kwargs:
        return None
    is_wrong = missing.select(1, 0) & (targets != operation.kwargs["ignore_index"])
    if operation.result.shape == targets.shape:
        return is_wrong
    return None if is_wrong.any() else is_wrong.new_zeros(())


def _is_uniform(mask: Tensor, dim: int) -> bool:
    return mask.ndim > 0 and mask.size(dim) > 0 and (mask.size(dim) == 1 or mask.stride(dim) == 0)


def _by_name(rules: dict[Rule, str]) -> dict[str, Rule]:
    return {name: rule for rule, names in rules.items() for name in names.split()}


# These may leave no gap in their result. Finding that out waits for the GPU.
DISCARDING = _by_name(
    {
        _product: "mul __and__ logical_and",
        _masked_fill: "masked_fill",
        _where: "where",
        _moved: "__getitem__ masked_select index_select select narrow",
        _loss_of_classes: "cross_entropy nll_loss",
    }
)
RULES = DISCARDING | _by_name(
    {
        _cast: "to type_as float double half bfloat16 long int cpu clone contiguous detach",
        _pointwise: "add sub __rsub__ neg abs clamp minimum maximum eq ne __eq__ __ne__ "
        "dropout gelu relu silu tanh sigmoid log_sigmoid",
        _quotient: "div",
        _power: "pow",
        _if_finite: "exp square",
        _moved: "transpose permute squeeze unsqueeze gather take_along_dim",
        _reshaped: "view reshape flatten unflatten view_as",
        _along_dim: "softmax log_softmax logsumexp sum mean argmax normalize",
        _linear: "linear matmul",
        _layer_norm: "layer_norm",
    }
)
