"""Making a user's own task from the config, and taking stock of its examples."""

import hashlib
from collections.abc import Mapping
from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np
import torch

from sweeper.config.workload import Workload
from sweeper.errors import BadInput, summary
from sweeper.records.examples import Item
from sweeper.workloads.task import Task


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
    """Shuffled, and as yet without digests."""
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
    return [replace(item, digest=_digest(task.examples_at[item.index])) for item in items]


def _digest(example: Any) -> int:
    return int.from_bytes(hashlib.sha256(_content(example)).digest()[:7])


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
