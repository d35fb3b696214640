"""The state of every random generator that a training step can draw from."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


class Generators:
    """The states of torch's, NumPy's and Python's global generators at one moment."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_host = torch.get_rng_state()
        self.on_device = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        self.numpy = np.random.get_state()
        self.python = random.getstate()

    @property
    def of_torch(self) -> list[bytes]:
        return [state.numpy().tobytes() for state in (self.on_host, self.on_device) if state is not None]

    @property
    def of_others(self) -> tuple[bytes, object]:
        return pickle.dumps(self.numpy), self.python

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Generators) and (self.of_torch, self.of_others) == (other.of_torch, other.of_others)

    def restore(self) -> None:
        torch.set_rng_state(self.on_host)
        if self.on_device is not None:
            torch.cuda.set_rng_state(self.on_device, self.device)
        np.random.set_state(self.numpy)
        random.setstate(self.python)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """A block that draws the numbers that came next at that moment, and leaves the generators as they are now."""
        with forked(self.device):
            self.restore()
            yield


@contextmanager
def forked(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Put the generators back after this block. With `seed`, seed them first; other GPUs' generators are left alone."""
    before = Generators(device)
    try:
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                with torch.cuda.device(device):
                    torch.cuda.manual_seed(seed)
            np.random.seed(seed)
            random.seed(seed)
        yield
    finally:
        before.restore()
