"""Tracing a model's trainable tensors back to those it was built with, after the user's code has rearranged them.

A patch may wrap or rename modules, and copy, merge, split or transpose weights. Seeding, checking and comparing all
go by the original names and shapes, so that such a cell can still be compared with the reference.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from sweeper.errors import Unsupported
from sweeper.kernels import noise
from sweeper.kernels.shards import local

SAMPLE_SIZE = 64  # values by which a copy of a frozen weight is recognised
RTOL, ATOL = 2**-7, 1e-6  # it may have been cast to 16 bits since
NEW_ROWS = " (new rows)"


class View(NamedTuple):
    """One of the model's present tensors, read as a list of rows."""

    name: str
    transposed: bool


@dataclass
class Assembly:
    """An original tensor, as rows of present ones."""

    shape: torch.Size
    transposed: bool
    parts: list[tuple[View, slice | Tensor]]

    def read(self, tensors: Mapping[str, Tensor]) -> Tensor:
        parts = [_rows(tensors[view.name], view.transposed)[index] for view, index in self.parts]
        rows = torch.cat(parts) if len(parts) > 1 else parts[0]
        return rows.T if self.transposed else rows.reshape(self.shape)

    def write(self, tensors: Mapping[str, Tensor], values: Tensor) -> None:
        left = _rows(values, self.transposed)
        for view, index in self.parts:
            tensor = tensors[view.name]
            rows = _rows(tensor, view.transposed)
            count = len(rows[index])
            rows[index] = left[:count].to(rows)
            left = left[count:]
            if rows.data_ptr() != tensor.data_ptr():  # it is not contiguous, so `rows` is a copy
                tensor.copy_(rows.view(tensor.shape))


@dataclass
class Origins:
    """Where each original trainable tensor is now."""

    tensors: dict[str, str | Assembly]  # by original name: its present name, or its parts
    modules: dict[str, str] = field(default_factory=dict)  # by present name: the original name

    @classmethod
    def unchanged(cls, names: Iterable[str]) -> Self:
        return cls({name: name for name in names})

    def require_whole_tensors(self) -> None:
        """Refuse to shard a tensor that is now rows of others: its rows would be on other ranks than theirs."""
        name = next((name for name, place in self.tensors.items() if isinstance(place, Assembly)), None)
        if name:
            raise Unsupported(f"your code has rearranged {name}, which cannot be traced across FSDP's shards")

    def read(self, present: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Weights or their gradients, under their original names and in their original shapes."""
        found = {}
        for name, place in self.tensors.items():
            if isinstance(place, Assembly) and all(view.name in present for view, _ in place.parts):
                found[name] = place.read(present)
            elif isinstance(place, str) and place in present:
                found[name] = present[place]
        return found

    def write(self, present: Mapping[str, Tensor], name: str, values: Tensor) -> None:
        """Write values to the tensor of this original name. For a sharded tensor, they are this rank's rows."""
        place = self.tensors[name]
        if isinstance(place, Assembly):
            place.write(present, values)
        else:
            local(present[place]).copy_(values)


class Inventory:
    """A model as it was built. It keeps no frozen weight alive."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.weights = {weight: name for name, weight in model.named_parameters() if weight.requires_grad}
        self.modules = WeakKeyDictionary({module: name for name, module in model.named_modules()})
        self.samples = {name: _sample(module) for name, module in model.named_modules()}

    @torch.no_grad()
    def trace(self) -> Origins:
        """Find the trainable tensors in the model as it is now: by identity, then by value, then by name."""
        modules = self._module_names()
        present = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        tensors: dict[str, str | Assembly] = {self.weights[w]: name for name, w in present.items() if w in self.weights}
        new = {name: weight for name, weight in present.items() if weight not in self.weights}
        gone = {name: weight for weight, name in self.weights.items() if name not in tensors}
        pool = _RowPool(new if gone else {})
        tensors |= {name: assembly for name, weight in gone.items() if (assembly := pool.take(weight))}
        tensors |= pool.leftovers()
        for name in new:
            if name not in pool.taken_from:
                owner, dot, attribute = name.rpartition(".")
                original = modules[owner] + dot + attribute
                tensors[f"{name} (new)" if original in tensors else original] = name
        return Origins(tensors, modules)

    def _module_names(self) -> dict[str, str]:
        """A new module is named after its parent, and an adapter after the layer that it adapts."""
        names: dict[str, str] = {}
        for name, module in self.model.named_modules():
            parent, _, child = name.rpartition(".")
            known = self.modules.get(module)
            if known is None and "base_layer" in module._modules and child != "base_layer":
                adapted = module
                while "base_layer" in adapted._modules:  # LoRA on experts nests one adapter per weight
                    adapted = adapted.get_submodule("base_layer")
                known = self.modules.get(adapted) or self._copied_from(adapted, name)
            names[name] = f"{names[parent]}.{child}".lstrip(".") if known is None else known
        return names

    def _copied_from(self, module: nn.Module, name: str) -> str | None:
        """The original module that had the same weight, the one of the same name first."""
        own = _sample(module)
        if own is None:
            return None
        for other in (name, *self.samples):
            sample = self.samples.get(other)
            if sample is not None and sample.shape == own.shape and torch.allclose(own, sample, RTOL, ATOL):
                return other
        return None


class _RowPool:
    """The rows and columns of the tensors that the user's code brought, from which original tensors are reassembled."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors
        self.taken_from: dict[str, View] = {}
        self.hashes: dict[View, list[int | None]] = {}  # None once a row is taken
        self.places: dict[int | None, list[tuple[View, int]]] = defaultdict(list)
        for name, tensor in tensors.items():
            for transposed in _orientations(tensor):
                view = View(name, transposed)
                self.hashes[view] = [*_hashes(tensor, transposed)]
                for row, value in enumerate(self.hashes[view]):
                    self.places[value].append((view, row))

    def take(self, original: Tensor) -> Assembly | None:
        if self.tensors:
            for transposed in _orientations(original):
                wanted = _hashes(original, transposed)
                if wanted and all(value in self.places for value in wanted):
                    found = list(self._take_rows(wanted))
                    if len(found) == len(wanted):
                        parts = [
                            (view, _index([row for _, row in rows])) for view, rows in groupby(found, itemgetter(0))
                        ]
                        self.taken_from |= {view.name: view for view, _ in parts}
                        return Assembly(original.shape, transposed, parts)
                    for (view, row), value in zip(found, wanted, strict=False):
                        self.hashes[view][row] = value
        return None

    def leftovers(self) -> dict[str, Assembly]:
        """The rows that no original accounts for, such as padding. The reference gives them no gradient."""
        found = {}
        for name, view in self.taken_from.items():
            rows = [row for row, value in enumerate(self.hashes[view]) if value is not None]
            if rows:
                shape = torch.Size([len(rows), _rows(self.tensors[name], view.transposed).shape[1]])
                found[name + NEW_ROWS] = Assembly(shape, False, [(view, _index(rows))])
        return found

    def _take_rows(self, wanted: list[int]) -> Iterator[tuple[View, int]]:
        """Take the longest run of matching rows each time, since single rows need not be unique."""
        done = 0
        while done < len(wanted):
            best: list[tuple[View, int]] = []
            for view, start in self.places[wanted[done]]:
                rows = self.hashes[view]
                length = 0
                most = min(len(rows) - start, len(wanted) - done)
                while length < most and rows[start + length] == wanted[done + length]:
                    length += 1
                if length > len(best):
                    best = [(view, start + offset) for offset in range(length)]
                if done + length == len(wanted):
                    break
            if not best:
                return
            for view, row in best:
                self.hashes[view][row] = None
            done += len(best)
            yield from best


def _orientations(tensor: Tensor) -> tuple[bool, ...]:
    return (False, True) if tensor.ndim == 2 else (False,)


def _rows(tensor: Tensor, transposed: bool) -> Tensor:
    """A tensor as a matrix. Each element of a vector is a row."""
    return tensor.T if transposed else tensor.flatten(0, -2) if tensor.ndim > 1 else tensor.view(-1, 1)


def _hashes(tensor: Tensor, transposed: bool) -> list[int]:
    rows = _rows(tensor, transposed).float().view(torch.int32)
    multipliers = noise.bits(f"rows/{rows.shape[1]}", 0, rows.shape[1], rows.device) | 1
    return (rows * multipliers).sum(1).add_(rows.shape[1]).tolist()


def _index(rows: list[int]) -> slice | Tensor:
    """A slice where possible, which reads without a copy."""
    consecutive = rows == list(range(rows[0], rows[0] + len(rows)))
    return slice(rows[0], rows[-1] + 1) if consecutive else torch.tensor(rows)


def _sample(module: nn.Module) -> Tensor | None:
    weight = module._parameters.get("weight")
    if weight is None or weight.ndim < 2:
        return None
    return weight.detach().flatten()[:: max(1, weight.numel() // SAMPLE_SIZE)].to("cpu", torch.float32, copy=True)
