"""An option group that is defined outside the package."""

from dataclasses import dataclass, replace

import torch.nn.functional as F

import sweeper
from sweeper.errors import Unsupported


@dataclass
class Activation(sweeper.Option):
    """SiLU, written out."""

    rounded: bool | None = None  # compute it in bf16; null: only on a GPU
    slope: float = 1.0  # anything else is a fault

    def resolve(self, context):
        return replace(self, rounded=context.on_gpu if self.rounded is None else self.rounded)

    def require_support(self, context):
        if context.model.experts:
            raise Unsupported("the experts have activations of their own")

    def twin(self):
        return replace(self, rounded=False)

    def export(self, to):
        return sweeper.Export({"my_silu": True}) if to.trainer == "axolotl" else super().export(to)

    def install(self, target, change):
        for layer in target.layers:
            layer.mlp.act_fn.forward = self.silu
        change.proofs.append(f"activation: {len(target.layers)} layers, {'rounded' if self.rounded else 'exact'}")

    def silu(self, x):
        return x * F.sigmoid(self.slope * (x.bfloat16() if self.rounded else x))
