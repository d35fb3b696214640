"""Gated delta networks: restarting their state at each packed example, and running them on fla's kernels."""

import inspect
import sys
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sweeper.errors import Unsupported
from sweeper.kernels import fla
from sweeper.kernels.checks import KernelChecks
from sweeper.kernels.varlen import BOUNDS, Bounds
from sweeper.models.rebinding import as_function, override_globals
from sweeper.models.structure import backbone, drop_hub_kernels

# The functions through which transformers' gated delta networks compute, in each such model's file.
DELTA_RULE = "torch_chunk_gated_delta_rule"
CONVOLUTION = "causal_conv1d_fn"
GATED_NORM = "RMSNormGated"  # ends the class name of their last norm


def has_gated_delta(model: Any) -> bool:
    """Whether it has gated delta networks. Configs call Mamba's layers, and others, `linear_attention` too."""
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return "linear_attention" in kinds and all(hasattr(_source(model), name) for name in (DELTA_RULE, CONVOLUTION))


def respect_bounds(model: Any, with_fla: KernelChecks | None = None) -> None:
    """Make the delta rule and the convolution stop at the bounds of a batch. `with_fla` runs them on fla's kernels."""
    if not has_gated_delta(model):
        raise Unsupported("fla has nothing to act on: the model has no gated delta network")
    drop_hub_kernels(model)
    source = _source(model)
    replacements = {
        name: torch.compiler.disable(partial(ours, inspect.unwrap(as_function(getattr(source, name))), with_fla))
        for name, ours in ((DELTA_RULE, _delta_rule), (CONVOLUTION, _convolution))
    }
    override_globals(model, source, replacements)


def fuse_gated_norms(model: Any, checks: KernelChecks) -> int:
    """Run the gated norms on fla's kernel, and return their number."""
    norms = [module for module in model.modules() if type(module).__name__.endswith(GATED_NORM)]
    for norm in norms:
        norm.forward = partial(_gated_norm, norm, checks)
    return len(norms)


def _source(model: Any) -> ModuleType:
    return sys.modules[type(backbone(model)).__module__]


def _delta_rule(stock: Any, checks: KernelChecks | None, *qkv: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
    if options.get("output_final_state") or options.get("initial_state") is not None:  # generating
        return stock(*qkv, g=g, beta=beta, **options)
    bounds = _bounds(qkv[0], options)
    normalise = {"use_qk_l2norm_in_kernel": options.get("use_qk_l2norm_in_kernel", False)}

    def plain(*tensors: Tensor) -> Tensor:
        sequences = zip(*(_split(tensor, bounds, dim=1) for tensor in tensors), strict=True)
        return torch.cat([stock(*sequence, **normalise)[0] for sequence in sequences], dim=1)

    if not checks:
        return plain(*qkv, g, beta), None
    kernel = partial(fla.delta_rule, bounds, **normalise)
    return checks.run_autotuned("fla's delta rule", kernel, plain, *qkv, g, beta), None


def _convolution(
    stock: Any, checks: KernelChecks | None, x: Tensor, weight: Tensor, bias: Any = None, **options: Any
) -> Tensor:
    bounds = _bounds(x, options)
    activation = options.get("activation")
    dilated = {"dilation": options["dilation"]} if options.get("dilation", 1) != 1 else {}  # fla has no such kernel

    def plain(x: Tensor, weight: Tensor) -> Tensor:
        own_bias = None if bias is None else bias.to(weight.dtype)
        return torch.cat([stock(part, weight, own_bias, activation, **dilated) for part in _split(x, bounds, 2)], dim=2)

    if dilated or not (checks and bounds):
        return plain(x, weight)
    kernel = partial(fla.convolution, bounds, bias=bias, activation=activation)
    return checks.run_autotuned("fla's convolution", kernel, plain, x, weight)


def _gated_norm(norm: Any, checks: KernelChecks, x: Tensor, gate: Tensor) -> Tensor:
    kernel = partial(fla.gated_norm, weight=norm.weight, activation=norm.activation, eps=norm.variance_epsilon)
    return checks.run_autotuned("fla's gated norm", kernel, partial(type(norm).forward, norm), x, gate)


def _bounds(tensor: Tensor, options: dict[str, Any]) -> Bounds | None:
    """The bounds of a packed row. The rows of a padded batch are separate already."""
    return options.get(BOUNDS) if len(tensor) == 1 else None


def _split(tensor: Tensor, bounds: Bounds | None, dim: int) -> tuple[Tensor, ...]:
    return tensor.split(bounds.lengths, dim) if bounds else (tensor,)
