"""The `Task` protocol, which the built-in language model and a user's own workload both follow."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sweeper.config import Workload
from sweeper.errors import BadInput, summary
from sweeper.options.target import Target
from sweeper.records import Item


class Loss(NamedTuple):
    share: Tensor  # a micro-batch's part of the step's mean loss
    terms: Tensor | None  # the losses that it sums, in the examples' order


class Task:
    """Write `build`, `examples`, and one of `loss` and `step`. The constructor's keywords come from the config."""

    unit = "tokens"  # what `tokens` counts
    device = torch.device("cpu")  # set before `build`; micro-batches belong here

    def build(self) -> nn.Module:
        """The model, on any device. torch's generator is seeded, so every cell gets the same weights."""
        raise NotImplementedError

    def examples(self) -> Sequence[Any]:
        """The examples, which must be the same in every process. torch's generator is seeded here too."""
        raise NotImplementedError

    def tokens(self, example: Any) -> int:
        """What an example costs. Steps, budgets and speeds are in this unit."""
        return len(example)

    def terms(self, example: Any) -> int:
        """How many terms an example adds to the loss. A step's loss is the mean over all of its terms."""
        return 1

    def loss(self, model: Any, examples: list[Any]) -> Tensor:
        """One micro-batch's loss terms in the examples' order, or else their sum. Never their mean."""
        raise NotImplementedError

    def step(self, model: Any, examples: list[Any]) -> Mapping[str, Tensor]:
        """In place of `loss`, without autograd: named tensors to compare, each a sum over the examples."""
        raise NotImplementedError

    def layers(self, model: Any) -> list[nn.Module]:
        """What is compiled and checkpointed: by default the longest list of modules, or else the whole model."""
        lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
        return list(max(lists, key=len, default=[model]))

    # The rest is how sweeper drives a task. The built-in language model overrides it; a user's task need not.

    def apply(self, recipe: Target) -> None:
        """Finish the model, for example with adapters. Called once its kernels are in place."""

    def probe(self, recipe: Target) -> None:
        """Run one short forward pass, so that options can be seen to act."""
        with torch.set_grad_enabled(self.has_autograd):
            (self.loss if self.has_autograd else self.step)(recipe.model, [self.examples_at[0]])

    def share(self, model: Any, batch: list[Any], step_terms: int, detailed: bool) -> Loss:
        """A micro-batch's part of the step's mean loss. With `detailed`, its terms are wanted too."""
        loss, count = self.loss(model, self.contents(batch)).float(), sum(item.labels for item in batch)
        if loss.ndim and loss.numel() != count:
            raise BadInput(f"loss() gave {loss.numel()} terms for examples whose terms() add up to {count}.")
        return Loss(loss.sum() / step_terms, loss.detach().flatten() if loss.ndim else None)

    def token_positions(self, batch: list[Any]) -> NDArray[np.int64] | None:
        """Where the examples' tokens lie in a layer's flattened output, if that is known."""
        return None

    def step_flops(self, model: Any, examples: list[Any]) -> float | None:
        """The model FLOPs of training on these examples, if they are known."""
        return None

    examples_at: Sequence[Any] = ()  # what `examples` returned

    def contents(self, batch: list[Any]) -> list[Any]:
        return [self.examples_at[item.index] for item in batch]

    @property
    def has_autograd(self) -> bool:
        return type(self).step is Task.step


def make_task(kind: Any, workload: Workload, knobs: dict[str, Any]) -> Task:
    name = workload.own_task
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise BadInput(f"'{name}' is not a subclass of sweeper.Task.")
    if (
        (kind.loss is Task.loss) == (kind.step is Task.step)
        or kind.build is Task.build
        or kind.examples is Task.examples
    ):
        raise BadInput(f"'{name}' must define build, examples, and exactly one of loss and step.")
    try:
        task = kind(**{key: value for key, value in workload.task.items() if key != "_target_"}, **knobs)
    except TypeError as error:
        raise BadInput(f"'{name}' cannot be made from task.* and knobs.*: {summary(error)}") from error
    torch.manual_seed(workload.seed)
    task.examples_at = task.examples()
    return task


def items_of(task: Task, seed: int) -> list[Item]:
    """An item for each example, shuffled. `digested` adds their digests."""
    items = []
    for index in np.random.default_rng(seed).permutation(len(task.examples_at)).tolist():
        example = task.examples_at[index]
        items.append(Item(index, int(task.tokens(example)), int(task.terms(example))))
        if min(items[-1].tokens, items[-1].labels) < 1:
            raise BadInput(f"Example {index} must have at least one token and one term, and has {items[-1]}.")
    if not items:
        raise BadInput(f"{type(task).__name__}.examples() gave none.")
    return items


def digested(task: Task, items: list[Item]) -> list[Item]:
    hashes = (hashlib.sha256(_content(example)).digest() for example in task.contents(items))
    return [replace(item, digest=int.from_bytes(each[:7])) for item, each in zip(items, hashes, strict=True)]


def _content(value: Any) -> bytes:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray):
        return repr(value.shape).encode() + (_content(value.tolist()) if value.dtype.hasobject else value.tobytes())
    if isinstance(value, Mapping):
        return _content(list(value.items()))
    if isinstance(value, list | tuple):
        return b"[" + b",".join(map(_content, value)) + b"]"
    if is_dataclass(value) or " at 0x" in repr(value):
        return _content(getattr(value, "__dict__", None))
    return repr(value).encode()
