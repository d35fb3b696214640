"""deterministic: the same bits from every run."""

import os
from dataclasses import dataclass

from sweeper.options.base import Change, Destination, Export, Option, Target

REFUSAL = "does not have a deterministic implementation"  # in torch's error for an operator that has none


@dataclass
class Determinism(Option):
    export_covers = ("value",)

    value: bool

    @property
    def active(self) -> bool:
        return self.value

    def export(self, to: Destination) -> Export:
        return Export({"full_determinism": self.value})

    def before_import(self) -> None:
        if self.value:
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # read once, as cuBLAS starts

    def install(self, target: Target, change: Change) -> None:
        import torch

        self.before_import()
        change.on_undo(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        torch.use_deterministic_algorithms(True)
        change.set_global(torch.backends.cudnn, "deterministic", True)
        change.set_global(torch.backends.cudnn, "benchmark", False)
        change.proofs.append("deterministic: torch's deterministic algorithms, fixed cuBLAS workspace, no cuDNN tuning")
