"""Checking kernels that have no fp32 form, and so cannot run in a twin, against their reference implementations."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

Kernel = Callable[..., torch.Tensor]


class KernelChecks:
    """Runs kernels, and while `recording`, keeps each one's first inputs for `compare`."""

    def __init__(self) -> None:
        self.probing = self.recording = False
        self.errors: dict[str, float] = {}  # by kernel: the worst relative error of its output and gradients
        self._calls: dict[str, tuple[Kernel, Kernel, list[torch.Tensor]]] = {}

    def run(self, name: str, kernel: Kernel, plain: Kernel, *inputs: torch.Tensor) -> torch.Tensor:
        # The comparison has to wait: autograd may be in the middle of a checkpointed layer.
        if self.recording and name not in self._calls:
            self._calls[name] = kernel, plain, [tensor.detach().clone() for tensor in inputs]
        return kernel(*inputs)

    @contextmanager
    def record(self, on: bool = True) -> Iterator[None]:
        before = self.recording
        self.recording = on
        try:
            yield
        finally:
            self.recording = before

    def run_autotuned(self, name: str, kernel: Kernel, plain: Kernel, *inputs: torch.Tensor) -> torch.Tensor:
        """Like `run`, but the short probe takes the plain form, since the kernel is tuned once, on its first input."""
        return plain(*inputs) if self.probing else self.run(name, kernel, plain, *inputs)

    def compare(self) -> None:
        """Update `errors` from the calls recorded since the last comparison."""
        while self._calls:
            name, call = self._calls.popitem()
            self.errors[name] = max(self.errors.get(name, 0), relative_error(*call))


def relative_error(kernel: Kernel, plain: Kernel, inputs: Sequence[torch.Tensor]) -> float:
    """The largest relative error of the kernel's output and input gradients, against `plain` in fp32."""
    pairs = zip(_outcome(kernel, inputs), _outcome(plain, [tensor.float() for tensor in inputs]), strict=True)
    errors = torch.stack([distance(own, true) for own, true in pairs])
    return errors.nan_to_num(nan=1e9, posinf=1e9).max().item()


def distance(own: torch.Tensor, true: torch.Tensor) -> torch.Tensor:
    """The relative error of one tensor, on its device."""
    return (own.float() - true).norm() / true.norm().clamp_min(1e-20)


def _outcome(kernel: Kernel, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.random.fork_rng([leaves[0].device] if leaves[0].is_cuda else []):  # so that both draw the same numbers
        output = kernel(*leaves)
    generator = torch.Generator(output.device).manual_seed(0)
    upstream = torch.randn(output.shape, generator=generator, device=output.device).bfloat16().to(output.dtype)
    with torch.autograd.set_multithreading_enabled(False):  # cuBLAS warns if it is the first to run on a new thread
        return [output.detach(), *torch.autograd.grad(output, leaves, upstream)]
