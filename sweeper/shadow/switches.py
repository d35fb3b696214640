"""The settings that options change for the whole process, since torch has them nowhere else."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

TF32 = ("matmul_tf32", "cudnn_tf32")

Switches = dict[str, Any]


def read() -> Switches:
    cudnn: Any = torch.backends.cudnn
    return {
        # Reading allow_tf32 raises once anyone, such as transformers, has set fp32_precision.
        "matmul_tf32": torch.backends.cuda.matmul.fp32_precision == "tf32",
        "cudnn_tf32": cudnn.conv.fp32_precision == "tf32",
        "algorithms": (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        "deterministic": cudnn.deterministic,
        "benchmark": cudnn.benchmark,
    }


def write(wanted: Switches) -> None:
    for name, value in changed(read(), wanted).items():
        if name == "matmul_tf32":
            torch.backends.cuda.matmul.allow_tf32 = value
        elif name == "cudnn_tf32":
            torch.backends.cudnn.allow_tf32 = value
        elif name == "algorithms":
            torch.use_deterministic_algorithms(value[0], warn_only=value[1])
        else:
            setattr(torch.backends.cudnn, name, value)


def changed(before: Switches, after: Switches) -> Switches:
    return {name: value for name, value in after.items() if value != before[name]}


@contextmanager
def kept() -> Iterator[Switches]:
    """Put all switches back after this block. Yields their values before it."""
    before = read()
    try:
        yield before
    finally:
        write(before)
