"""The `Task` protocol, which the built-in language model and a user's own workload both follow."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sweeper.config import Workload
from sweeper.errors import BadInput, summary
from sweeper.options.target import Target
from sweeper.records import Item
from sweeper.workloads.digest import digest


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
        """What is compiled and checkpointed: by default the layers of every outermost stack, or else the model."""
        return list(dict.fromkeys(_stacked_layers(model))) or [model]

    # The rest is how sweeper drives a task. The built-in language model overrides it; a user's task need not.

    def apply(self, target: Target) -> None:
        """Finish the model, for example with adapters. Called once its kernels are in place."""
        if self.has_autograd:
            for module in target.model.modules():
                # A transformers decoder fills a KV cache by default, and a recomputed layer would append to it again.
                if getattr(getattr(module, "config", None), "use_cache", False):
                    module.config.use_cache = False

    def probe(self, target: Target) -> None:
        """Run one short forward pass, so that options can be seen to act."""
        with torch.set_grad_enabled(self.has_autograd):
            (self.loss if self.has_autograd else self.step)(target.model, [self.examples_at[0]])

    def share(self, model: Any, batch: list[Any], step_terms: int, detailed: bool) -> Loss:
        """A micro-batch's part of the step's mean loss. With `detailed`, its terms are wanted too."""
        loss = self.loss(model, self.contents(batch)).float()
        count = sum(item.labels for item in batch)
        if loss.ndim and loss.numel() != count:
            raise BadInput(f"loss() gave {loss.numel()} terms for examples whose terms() add up to {count}.")
        return Loss(loss.sum() / step_terms, loss.detach().flatten() if loss.ndim else None)

    def token_positions(self, batch: list[Any]) -> NDArray[np.int64] | None:
        """Where the examples' tokens lie in a layer's flattened output, if that is known."""
        return None

    def step_flops(self, model: Any, examples: list[Any]) -> float | None:
        """The model FLOPs of training on these examples, if they are known."""
        return None

    splitting: Any = None  # set before `build` under FSDP: how a rank can keep only its own rows as it loads
    examples_at: Sequence[Any] = ()  # what `examples` returned

    def contents(self, batch: list[Any]) -> list[Any]:
        return [self.examples_at[item.index] for item in batch]

    @property
    def has_autograd(self) -> bool:
        return type(self).step is Task.step


def _stacked_layers(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost stacks that have weights. One without a `forward` only groups other modules."""
    is_stack = _is_stack(module)
    for child in module.children():
        if not is_stack or type(child).forward is nn.Module.forward:
            yield from _stacked_layers(child)
        elif any(True for _ in child.parameters()):
            yield child


def _is_stack(module: nn.Module) -> bool:
    """Whether this is a `ModuleList`, or another container in which a kind of block repeats."""
    blocks = Counter(type(child) for child in module.children() if any(True for _ in child.children()))
    repeats = isinstance(module, nn.Sequential | nn.ModuleDict) and max(blocks.values(), default=0) > 1
    return repeats or isinstance(module, nn.ModuleList)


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
    """The items with their examples' digests, which tell `resume` whether the data has changed."""
    try:
        return [replace(item, digest=digest(task.examples_at[item.index])) for item in items]
    except Exception as error:  # an example's own methods can raise anything
        raise BadInput(
            f"An example of {type(task).__name__} cannot be digested, so a change to it would go unnoticed "
            f"({summary(error)}). Build examples from tensors, arrays, plain values or objects that can be pickled."
        ) from error
