"""Linear-attention layers: fla's kernels, and a state that starts afresh with each packed example."""

import inspect
import sys
from functools import cache, lru_cache, partial, update_wrapper
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from sweeper.errors import Unsupported
from sweeper.records.config.setup import Setup
from sweeper.setups import tuning
from sweeper.setups.batching import BOUNDS, Bounds
from sweeper.setups.stand_ins import StandIns

# The functions through which transformers' gated delta networks compute, in the module of each such model.
DELTA_RULE, CONVOLUTION = "torch_chunk_gated_delta_rule", "causal_conv1d_fn"
GATED_NORM = "RMSNormGated"  # ends the name of their last norm's class
# Where fla 0.4 and 0.6 keep their kernels.
FLA_MODULES = {
    "chunk_gated_delta_rule": ["fla.ops.gated_delta_rule"],
    "causal_conv1d": ["fla.modules.convolution", "fla.modules.causal_conv1d"],
    "rms_norm_gated": ["fla.modules.fused_norm_gate", "fla.modules.norm.fused_norm_gate"],
}


def apply(model: Any, setup: Setup, stand_ins: StandIns) -> str:
    source = sys.modules[type(model).__module__]
    if not (hasattr(source, DELTA_RULE) and hasattr(source, CONVOLUTION)):
        raise Unsupported("packing and fla need a gated delta network, and this model's linear attention is not one")
    for name, replacement in ((DELTA_RULE, _delta_rule), (CONVOLUTION, _convolution)):
        plain = inspect.unwrap(getattr(source, name))
        ours = update_wrapper(partial(replacement, plain, stand_ins if setup.kernels.fla else None), plain)
        setattr(source, name, torch.compiler.disable(ours))
    if not setup.kernels.fla:
        return "kernels: linear attention runs through transformers"
    if not setup.packed:  # this much is what installing fla gives a user of transformers
        return "kernels: linear attention runs through fla's delta rule"
    if setup.compiled:  # a compiler fuses the norm itself, and would have to break its graph for fla's
        return "kernels: linear attention runs through fla's delta rule and its convolution"
    norms = [each for each in model.modules() if type(each).__name__.endswith(GATED_NORM)]
    for norm in norms:
        norm.forward = partial(_gated_norm, norm, stand_ins)
    return f"kernels: linear attention runs through fla's delta rule, its convolution and {len(norms)} gated norms"


def _delta_rule(plain: Any, fla: StandIns | None, *qkv: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
    bounds = _bounds(qkv[0], options)
    normalise = {"use_qk_l2norm_in_kernel": options.get("use_qk_l2norm_in_kernel", False)}
    if options.get("output_final_state") or options.get("initial_state") is not None:  # generating
        return plain(*qkv, g=g, beta=beta, **options)

    def stand_in(*tensors: Tensor) -> Tensor:
        sequences = zip(*(_split(tensor, bounds, dim=1) for tensor in tensors), strict=True)
        return torch.cat([plain(*sequence, **normalise)[0] for sequence in sequences], dim=1)

    def kernel(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        if (groups := value.shape[2] // query.shape[2]) > 1:
            query, key = query.repeat_interleave(groups, dim=2), key.repeat_interleave(groups, dim=2)
        # A padded batch goes as one row too, or fla would compile again for each number of rows.
        apart = _for_fla(bounds or _equal_rows(*value.shape[:2], value.device, torch.is_inference_mode_enabled()))
        row = (tensor.flatten(0, 1)[None] for tensor in (query, key, value, g, beta))
        return _from_fla("chunk_gated_delta_rule")(*row, **normalise, **apart)[0].view(value.shape)

    return fla.run_tuned("fla's delta rule", kernel, stand_in, *qkv, g, beta) if fla else stand_in(*qkv, g, beta), None


def _convolution(
    plain: Any, fla: StandIns | None, x: Tensor, weight: Tensor, bias: Any = None, **options: Any
) -> Tensor:
    bounds, activation = _bounds(x, options), options.get("activation")

    def stand_in(x: Tensor, weight: Tensor) -> Tensor:
        own_bias = None if bias is None else bias.to(weight.dtype)
        return torch.cat([plain(part, weight, own_bias, activation) for part in _split(x, bounds, dim=2)], dim=2)

    def kernel(x: Tensor, weight: Tensor) -> Tensor:
        assert bounds
        output = _from_fla("causal_conv1d")(x.mT, weight, bias, activation=activation, **_for_fla(bounds))[0]
        if output.requires_grad:  # fla 0.4.2 reads this gradient as if it were contiguous
            output.register_hook(Tensor.contiguous)
        return output.mT

    return fla.run_tuned("fla's convolution", kernel, stand_in, x, weight) if fla and bounds else stand_in(x, weight)


def _gated_norm(norm: Any, fla: StandIns, x: Tensor, gate: Tensor) -> Tensor:
    def kernel(x: Tensor, gate: Tensor) -> Tensor:
        return _from_fla("rms_norm_gated")(x, gate, norm.weight, None, norm.activation, eps=norm.variance_epsilon)

    return fla.run_tuned("fla's gated norm", kernel, partial(type(norm).forward, norm), x, gate)


@cache
def _from_fla(kernel: str) -> Any:
    if not (home := next(filter(find_spec, FLA_MODULES[kernel]), None)):
        raise Unsupported(f"this release of fla keeps {kernel} elsewhere; try fla-core 0.6, or kernels.fla=false")
    module = import_module(home)
    tuning.hasten("fla")
    return getattr(module, kernel)


def _bounds(tensor: Tensor, options: dict[str, Any]) -> Bounds | None:
    """The rows of a padded batch are apart already."""
    return options.get(BOUNDS) if len(tensor) == 1 else None


def _split(tensor: Tensor, bounds: Bounds | None, dim: int) -> tuple[Tensor, ...]:
    return tensor.split(bounds.lengths, dim) if bounds else (tensor,)


@lru_cache(maxsize=1)  # fla makes its indices once for all layers if they bring the very same tensors
def _equal_rows(rows: int, length: int, device: torch.device, inferring: bool) -> Bounds:
    """Tensors that were made while `inferring` could not be saved for a later backward pass."""
    return Bounds([length] * rows, device)


def _for_fla(bounds: Bounds) -> dict[str, Tensor]:
    """Without the host's copy it would read the device's, and wait for the GPU."""
    return {"cu_seqlens": bounds.offsets, "cu_seqlens_cpu": bounds.host_offsets}
