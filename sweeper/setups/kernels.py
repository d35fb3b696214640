"""kernels: replacements for the model's own layers, from libraries."""

import sys
from typing import Any

from sweeper.errors import Unsupported
from sweeper.records.arguments import liger_switches
from sweeper.records.config.setup import Kernels, LigerKernel

LIGER_CLASS_WORDS = {
    LigerKernel.rms_norm: ("RMSNorm",),
    LigerKernel.swiglu: ("GLU", "MLP", "Experts"),
    LigerKernel.rope: ("rotary",),
}


def hide_unchosen(kernels: Kernels) -> None:
    """Call before a model's code is imported: transformers takes these packages merely for being installed."""
    for package in ("causal_conv1d", "mamba_ssm", *(() if kernels.fla else ("fla",))):
        sys.modules[package] = None  # type: ignore[assignment]


def apply_liger(model: Any, wanted: list[LigerKernel]) -> str:
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    wanted = [kernel for kernel in wanted if kernel is not LigerKernel.cross_entropy]  # that one is the loss's
    try:
        _apply_liger_kernel_to_instance(model, **liger_switches(wanted))
    except NotImplementedError as error:
        raise Unsupported(f"Liger refuses this model: {error}") from error
    return prove_liger(model, wanted)


def prove_liger(model: Any, wanted: list[LigerKernel]) -> str:
    """For a model that it does not know, Liger only writes to the log."""
    wanted = [kernel for kernel in wanted if kernel in LIGER_CLASS_WORDS]
    forwards = [module.forward for module in model.modules()]
    forwards.append(getattr(sys.modules[type(model).__module__], "apply_rotary_pos_emb", None))
    swapped = [forward.__qualname__ for forward in forwards if _comes_from(forward, "liger_kernel")]
    counts = {k: sum(any(word in name for word in LIGER_CLASS_WORDS[k]) for name in swapped) for k in wanted}
    if missing := [kernel for kernel, count in counts.items() if not count]:
        raise Unsupported(f"Liger has no {' or '.join(missing)} for {model.config.model_type} models")
    return "kernels: Liger replaced " + ", ".join(f"{n} {kernel}" for kernel, n in counts.items())


def _comes_from(function: Any, package: str) -> bool:
    return str(getattr(function, "__module__", "")).startswith(package)
