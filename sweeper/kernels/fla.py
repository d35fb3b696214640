"""fla's linear-attention kernels, with a shorter autotuning: from a cold cache, fla's own takes over five minutes.

Their reference implementations are transformers' own functions.
"""

import ast
import inspect
import sys
import textwrap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from sweeper.errors import Unsupported
from sweeper.kernels.varlen import Bounds

# Where fla 0.4 and 0.6 keep their kernels.
MODULES = {
    "chunk_gated_delta_rule": ["fla.ops.gated_delta_rule"],
    "causal_conv1d": ["fla.modules.convolution", "fla.modules.causal_conv1d"],
    "rms_norm_gated": ["fla.modules.fused_norm_gate", "fla.modules.norm.fused_norm_gate"],
}
SIZE_CLASS = "NB"  # fla tunes again for each value of this argument, which grows by one every 1,024 or 2,048 tokens
WARM_UP_MS, TIMED_MS = 2, 10  # for each configuration; Triton takes 25 and 100


def delta_rule(bounds: Bounds | None, *tensors: Tensor, **options: Any) -> Tensor:
    """The gated delta rule on query, key, value, g and beta. Without `bounds`, each row is one sequence."""
    query, key, value, g, beta = tensors
    groups = value.shape[2] // query.shape[2]
    if groups > 1:
        query = query.repeat_interleave(groups, dim=2)
        key = key.repeat_interleave(groups, dim=2)
    # A padded batch is flattened to one row too, or fla would compile again for each batch size.
    bounds = bounds or _equal_rows(*value.shape[:2], value.device, torch.is_inference_mode_enabled())
    row = (tensor.flatten(0, 1)[None] for tensor in (query, key, value, g, beta))
    return _load("chunk_gated_delta_rule")(*row, **options, **_offsets(bounds))[0].view(value.shape)


def convolution(bounds: Bounds, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    output = _load("causal_conv1d")(x.mT, weight, bias, activation=activation, **_offsets(bounds))[0]
    if output.requires_grad:  # fla 0.4.2 reads this gradient as if it were contiguous
        output.register_hook(Tensor.contiguous)
    return output.mT


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, activation: str, eps: float) -> Tensor:
    return _load("rms_norm_gated")(x, gate, weight, None, activation, eps=eps)


@cache
def _load(kernel: str) -> Any:
    name = next(filter(find_spec, MODULES[kernel]), None)
    if not name:
        raise Unsupported(f"this release of fla keeps {kernel} elsewhere; try fla-core 0.6, or kernels.fla=false")
    module = import_module(name)
    shorten_autotuning("fla")
    return getattr(module, kernel)


@lru_cache(maxsize=1)  # fla computes its indices once for all layers if they pass the very same tensors
def _equal_rows(rows: int, length: int, device: torch.device, inference: bool) -> Bounds:
    """`inference` is part of the cache's key: tensors made in inference mode cannot be saved for backward."""
    return Bounds([length] * rows, device)


def _offsets(bounds: Bounds) -> dict[str, Tensor]:
    """Pass the host's copy too, or fla would read the device's and synchronise with the GPU."""
    return {"cu_seqlens": bounds.offsets, "cu_seqlens_cpu": bounds.host_offsets}


def shorten_autotuning(package: str) -> None:
    """Speed up the autotuners of the package's kernels that are imported by now. Every configuration is still tried."""
    from triton.runtime import Autotuner, KernelInterface

    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package and module]
    for kernel in (value for module in modules for value in vars(module).values()):
        while isinstance(kernel, KernelInterface) and not isinstance(kernel, Autotuner):
            kernel = kernel.fn  # past its heuristics
        if isinstance(kernel, Autotuner) and "_bench" not in vars(kernel):
            kernel._bench = partial(_compile_together, kernel, kernel._bench)
            kernel.do_bench = _time_briefly
            if SIZE_CLASS in kernel.keys and not _reads(kernel.base_fn, SIZE_CLASS):
                kernel.run = partial(_in_one_size, kernel.run)


def _compile_together(tuner: Any, bench: Callable[..., Any], *args: Any, config: Any, **options: Any) -> Any:
    """Compile all configurations in parallel before the first is timed; Triton compiles them one by one."""
    from triton import AsyncCompileMode

    if config is tuner.configs[0]:
        # One that cannot be compiled fails again when it is timed, where Triton handles the error.
        with ThreadPoolExecutor() as threads, AsyncCompileMode(threads, ignore_errors=True):
            for each in tuner.configs:
                tuner.fn.run(*args, **options | each.all_kwargs() | {"warmup": True})
    return bench(*args, config=config, **options)


def _time_briefly(launch: Callable[[], object], **options: Any) -> Any:
    from triton.runtime import driver

    return driver.active.get_benchmarker()(launch, warmup=WARM_UP_MS, rep=TIMED_MS, **options)


def _in_one_size(run: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Reuse the first call's tuning for all sizes. A cell's first micro-batch holds its longest example."""
    if SIZE_CLASS in options:
        options[SIZE_CLASS] = 0
    return run(*args, **options)


def _reads(function: Callable[..., Any], argument: str) -> bool:
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    return any(isinstance(node, ast.Name) and node.id == argument for node in ast.walk(tree))
