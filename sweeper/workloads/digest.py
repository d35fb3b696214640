"""Digest any example by its content, with the same result in every process.

A repr can leave values out, and a pickle's bytes depend on object identity and on the order of sets.
"""

import copyreg
import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from sweeper.records import files

PLAIN = (type(None), bool, int, float, complex, str, bytes)  # their repr is their whole value
PICKLE_PROTOCOL = 4  # the last that copies buffers
EXACT_IN_FP64 = 2**53


def digest(example: Any) -> int:
    """A 56-bit digest. Raises if some part of the example does not expose its state, as a generator does not."""
    return int.from_bytes(hashlib.sha256(_content(example, ())).digest()[:7])


def _content(value: Any, parents: tuple[int, ...]) -> bytes:
    if type(value) in PLAIN or isinstance(value, np.number | np.bool_ | np.character):
        return repr(value).encode()
    if id(value) in parents:
        return b"<parent %d>" % parents.index(id(value))
    parents = (*parents, id(value))
    if isinstance(value, torch.Tensor):
        value = _as_array(value)
    if isinstance(value, np.ndarray):
        data = _content(value.tolist(), parents) if value.dtype.hasobject else value.tobytes()
        return repr(value.shape).encode() + data
    if isinstance(value, set | frozenset):
        return b"{" + b",".join(sorted(_content(part, parents) for part in value)) + b"}"
    return b"[" + b",".join(_content(part, parents) for part in _parts(value)) + b"]"


def _as_array(tensor: torch.Tensor) -> Any:
    tensor = tensor.detach().cpu().to_dense()
    too_wide = tensor.is_complex() or (tensor.dtype == torch.int64 and (tensor.abs() > EXACT_IN_FP64).any())
    return (tensor if too_wide else tensor.double()).numpy(force=True)  # NumPy has no bf16


def _parts(value: Any) -> list[Any]:
    """The values that an object is made of: for most classes, those that pickle would save."""
    if isinstance(value, list | tuple | Mapping):
        attributes = getattr(value, "__dict__", {}) if isinstance(value, list | tuple | dict) else {}
        return [*(value.items() if isinstance(value, Mapping) else value), *attributes.items()]
    if isinstance(value, Path):
        return [str(value), files.file_digest(value)]
    if isinstance(value, FunctionType):  # its code is covered by the digests of the imported sources
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__qualname__, value.__defaults__, value.__kwdefaults__, captured]
    if isinstance(value, type | ModuleType):
        return [value.__name__]
    reducer: Any = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(PICKLE_PROTOCOL)
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]
