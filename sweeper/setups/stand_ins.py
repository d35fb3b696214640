"""Kernels that have no fp32 form. A twin runs a plain stand-in, so the two are compared on the same inputs."""

from collections.abc import Callable, Sequence

import torch

Kernel = Callable[..., torch.Tensor]


class StandIns:
    def __init__(self) -> None:
        self.probing = self.watching = False
        self.errors: dict[str, float] = {}  # the worst of each kernel's output and gradients, relative
        self._calls: dict[str, tuple[Kernel, Kernel, list[torch.Tensor]]] = {}

    def run(self, name: str, real: Kernel, stand_in: Kernel, *inputs: torch.Tensor) -> torch.Tensor:
        # Comparing has to wait: autograd may be in the middle of a checkpointed layer.
        if self.watching and name not in self._calls:
            self._calls[name] = real, stand_in, [tensor.detach().clone() for tensor in inputs]
        return real(*inputs)

    def run_tuned(self, name: str, real: Kernel, stand_in: Kernel, *inputs: torch.Tensor) -> torch.Tensor:
        """For a kernel that is tuned for good on its first input, which a probe's few tokens must not be."""
        return stand_in(*inputs) if self.probing else self.run(name, real, stand_in, *inputs)

    def compare(self) -> None:
        """Each kernel's first call since the last comparison."""
        while self._calls:
            name, (real, stand_in, inputs) = self._calls.popitem()
            pairs = zip(_outcome(real, inputs), _outcome(stand_in, [tensor.float() for tensor in inputs]), strict=True)
            errors = torch.stack([(own.float() - true).norm() / true.norm().clamp_min(1e-20) for own, true in pairs])
            self.errors[name] = max(self.errors.get(name, 0), errors.nan_to_num(nan=1e9, posinf=1e9).max().item())


def _outcome(kernel: Kernel, inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = kernel(*leaves)
    generator = torch.Generator(output.device).manual_seed(0)
    upstream = torch.randn(output.shape, generator=generator, device=output.device).bfloat16().to(output.dtype)
    return [output.detach(), *torch.autograd.grad(output, leaves, upstream)]
